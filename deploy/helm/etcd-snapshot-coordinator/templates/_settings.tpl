{{/* The settings file. Commands run by kubectl exec read it too, which they would not do with flags. */}}
{{- define "coordinator.settings" -}}
{{- $host := include "coordinator.host" . | fromYaml }}
{{- $secrets := "/etc/coordinator/secrets" }}
{{- $own := dict
  "scope" .Values.scope
  "distribution" $host.distribution
  "cluster-config" $host.clusterConfig
  "etcd-endpoints" "https://127.0.0.1:2379"
  "etcd-cacert" (printf "%s/%s" $host.etcdTlsDir $host.etcdCa)
  "etcd-cert" (printf "%s/%s.crt" $host.etcdTlsDir $host.etcdClient)
  "etcd-key" (printf "%s/%s.key" $host.etcdTlsDir $host.etcdClient)
  "state-dir" (get (include "coordinator.hostMounts" . | fromYaml) "state").path
  "catalog" "on"
  "api-token-file" (printf "%s/token" $secrets)
  "api-save-token-file" (printf "%s/save-token" $secrets)
  "api-tls-cert" (printf "%s/tls.crt" $secrets)
  "api-tls-key" (printf "%s/tls.key" $secrets)
  "api-tls-ca" (printf "%s/ca.crt" $secrets) }}
{{- /* The coordinator then finds the datastore itself, and so follows a move to etcd. */}}
{{- if include "coordinator.onSqlite" . }}
  {{- $own = omit $own "etcd-endpoints" "catalog" }}
  {{- if eq $host.clusterConfig "off" }}{{ $_ := set $own "sqlite-file" (printf "%s/server/db/state.db" $host.dataDir) }}{{ end }}
{{- end }}
{{- /* A kubelet with its default thresholds evicts pods when the disk of its images is 85% full. */}}
{{- if eq .Values.preset "kubeadm" }}{{ $_ := set $own "disk-reserve" 15 }}{{ end }}
{{- with $host.dataDir }}{{ $_ := set $own "data-dir" . }}{{ end }}
{{- /* Else the cluster's own setting counts: failing there beats saving where k3s does not look. */}}
{{- if or .Values.host.snapshotDir (not $host.dataDir) }}
  {{- $_ := set $own "etcd-snapshot-dir" $host.snapshotDir }}
{{- end }}
{{- range $name, $_ := .Values.secretSettings }}
  {{- $_ := set $own (printf "%s-file" $name) (printf "%s/%s" $secrets $name) }}
{{- end }}
{{- with (include "coordinator.destinations" . | fromYaml).list }}{{ $_ := set $own "destinations" . }}{{ end }}

{{- $elsewhere := dict
  "scope" "scope" "distribution" "preset" "cluster-config" "host.clusterConfig" "data-dir" "host.dataDir"
  "etcd-snapshot-dir" "host.snapshotDir" "state-dir" "host.snapshotDir" "api-listen" "api.address and api.port"
  "node-name" "nodeSelector" "api-token" "api.tokenSecret" "api-save-token" "api.tokenSecret"
  "token" "host.dataDir" "etcd-s3-access-key" "secretSettings" "etcd-s3-secret-key" "secretSettings"
  "etcd-s3-session-token" "secretSettings" "heartbeat-url" "secretSettings" "notify-url" "secretSettings"
  "destinations" "the top-level value destinations" }}
{{- range $name, $value := .Values.settings }}
  {{- with get $elsewhere $name }}
    {{- fail (printf "settings.%s is a secret, or the chart's to set; use %s instead" $name .) }}
  {{- end }}
  {{- if and (eq $name "etcd-s3-proxy") (contains "@" (toString $value)) }}
    {{- fail "settings.etcd-s3-proxy holds a password; give COORDINATOR_ETCD_S3_PROXY in env, from a Secret" }}
  {{- end }}
  {{- /* YAML reads an unquoted on or off as a boolean. */}}
  {{- if and (kindIs "bool" $value) (or (eq $name "catalog") (hasSuffix "-cron" $name)) }}
    {{- $value = ternary "on" "off" $value }}
  {{- end }}
  {{- $_ := set $own $name $value }}
{{- end }}
{{- toYaml $own }}
{{- end }}
