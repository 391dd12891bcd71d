{{- define "coordinator.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes the root and the object's name. */}}
{{- define "coordinator.metadata" -}}
{{- $root := first . -}}
name: {{ last . | quote }}
labels:
  {{- include "coordinator.selector" $root | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{- define "coordinator.tokenSecret" -}}
{{ .Values.api.tokenSecret | default (printf "%s-token" .Release.Name) }}
{{- end }}

{{- define "coordinator.tlsSecret" -}}
{{ .Values.api.tlsSecret | default (printf "%s-tls" .Release.Name) }}
{{- end }}

{{/* The preset, with the host values laid over it. YAML reads an unquoted off as false. */}}
{{- define "coordinator.host" -}}
{{- $host := .Values.host }}
{{- $config := ternary "off" $host.clusterConfig (kindIs "bool" $host.clusterConfig) }}
{{- $port := ternary "" (toString $host.apiServerPort) (kindIs "invalid" $host.apiServerPort) }}
{{- if eq .Values.preset "kubeadm" }}
distribution: k3s
nodeRole: node-role.kubernetes.io/control-plane
snapshotDir: {{ $host.snapshotDir | default "/var/lib/etcd-snapshot-coordinator/snapshots" | clean | quote }}
etcdTlsDir: {{ $host.etcdTlsDir | default "/etc/kubernetes/pki/etcd" | clean | quote }}
etcdCa: ca.crt
etcdClient: healthcheck-client
apiServerPort: {{ $port | default "6443" | quote }}
clusterConfig: {{ $config | default "off" | quote }}
{{- else }}
{{- $data := $host.dataDir | default (printf "/var/lib/rancher/%s" .Values.preset) | clean }}
distribution: {{ .Values.preset }}
nodeRole: node-role.kubernetes.io/etcd
dataDir: {{ $data | quote }}
snapshotDir: {{ $host.snapshotDir | default (printf "%s/server/db/snapshots" $data) | clean | quote }}
etcdTlsDir: {{ $host.etcdTlsDir | default (printf "%s/server/tls/etcd" $data) | clean | quote }}
etcdCa: server-ca.crt
etcdClient: client
{{- /* On a node with etcd alone, this is the distribution's own load balancer for the API servers. */}}
apiServerPort: {{ $port | default (eq .Values.preset "k3s" | ternary "6444" "6443") | quote }}
clusterConfig: {{ $config | default (printf "/etc/rancher/%s/config.yaml" .Values.preset) | quote }}
{{- end }}
{{- end }}

{{/*
The snapshot directory's siblings are mounted one by one, because etcd's live data is one of them. Only SQLite needs all of
server/db: its readers write to the -shm file, which the server makes anew at each start. Mounts are made in name order.
*/}}
{{- define "coordinator.hostMounts" -}}
{{- $host := include "coordinator.host" . | fromYaml }}
{{- $parent := dir $host.snapshotDir }}
snapshots: {path: {{ $host.snapshotDir | quote }}, type: DirectoryOrCreate, readOnly: false}
sidecars: {path: {{ printf "%s/.metadata" $parent | clean | quote }}, type: DirectoryOrCreate, readOnly: false}
state: {path: {{ printf "%s/.coordinator" $parent | clean | quote }}, type: DirectoryOrCreate, readOnly: false}
{{- /* Also with etcd, so that the copies from before a move to it stay listed. */}}
{{- if eq .Values.preset "k3s" }}
sqlite-copies: {path: {{ printf "%s-sqlite" $host.snapshotDir | quote }}, type: DirectoryOrCreate, readOnly: false}
{{- end }}
{{- if include "coordinator.onSqlite" . }}
database: {path: {{ printf "%s/server/db" $host.dataDir | quote }}, type: Directory, readOnly: false}
etcd-data: {path: {{ printf "%s/server/db/etcd" $host.dataDir | quote }}, type: DirectoryOrCreate, readOnly: true}
{{- end }}
etcd-tls: {path: {{ $host.etcdTlsDir | quote }}, type: Directory, readOnly: true}
{{- /* The recovery kit mounts the directory that holds the token. */}}
{{- if and $host.dataDir (not (include "coordinator.kitIsOn" .)) }}
server-token: {path: {{ printf "%s/server/token" $host.dataDir | quote }}, type: File, readOnly: true}
{{- end }}
{{- if ne $host.clusterConfig "off" }}
cluster-config: {path: {{ dir $host.clusterConfig | quote }}, type: DirectoryOrCreate, readOnly: true}
{{- end }}
{{- end }}
