{{/*
"true" if the pods are to back up a k3s on SQLite. The answer is kept, since a look at the Nodes costs a request.

Labels alone cannot tell: a server with disable-etcd, or on MySQL, has the same as one on SQLite.
*/}}
{{- define "coordinator.onSqlite" -}}
{{- if not (hasKey . "onSqlite") }}
  {{- $wanted := .Values.datastore | default "auto" }}
  {{- $given := keys (.Values.settings | default dict) }}
  {{- range .Values.env }}
    {{- $given = append $given (toString .name | trimPrefix "COORDINATOR_" | lower | replace "_" "-") }}
  {{- end }}
  {{- range $setting, $datastore := dict "etcd-endpoints" "etcd" "sqlite-file" "sqlite" }}
    {{- if has $setting $given }}
      {{- if not (has $wanted (list "auto" $datastore)) }}
        {{- fail (printf "the setting %s is for %s, but the datastore is %s; remove one of the two" $setting $datastore $wanted) }}
      {{- end }}
      {{- $wanted = $datastore }}
    {{- end }}
  {{- end }}
  {{- if and (eq $wanted "sqlite") (ne .Values.preset "k3s") }}
    {{- fail (printf "only k3s runs on SQLite, but the preset is %s; remove datastore and sqlite-file" .Values.preset) }}
  {{- end }}
  {{- /* Whoever may create the chart's ClusterRole may list Nodes. For anybody else, a lookup could fail. */}}
  {{- if and (eq $wanted "auto") (eq .Values.preset "k3s") .Values.rbac.create }}
    {{- $wanted = include "coordinator.datastoreOfNodes" . }}
  {{- end }}
  {{- $_ := set . "onSqlite" (eq $wanted "sqlite") }}
{{- end }}
{{- if .onSqlite }}true{{ end }}
{{- end }}

{{/* "sqlite" if the cluster has a k3s server, and no Node runs etcd or names a datastore. `helm template` sees no Nodes. */}}
{{- define "coordinator.datastoreOfNodes" -}}
{{- $hasServer := false }}
{{- $hasOther := false }}
{{- range (lookup "v1" "Node" "" "").items }}
  {{- $labels := .metadata.labels | default dict }}
  {{- $notes := .metadata.annotations | default dict }}
  {{- $hasOther = or $hasOther (hasKey $labels "node-role.kubernetes.io/etcd") }}
  {{- if and (hasKey $labels "node-role.kubernetes.io/control-plane") (hasKey $notes "k3s.io/node-args") }}
    {{- $hasServer = true }}
    {{- $started := print (get $notes "k3s.io/node-args") (get $notes "k3s.io/node-env") }}
    {{- $hasOther = or $hasOther (regexMatch `"(--datastore-endpoint|K3S_DATASTORE_ENDPOINT)"` $started) }}
  {{- end }}
{{- end }}
{{- if and $hasServer (not $hasOther) }}sqlite{{ end }}
{{- end }}
