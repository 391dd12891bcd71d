{{/* "true" if the recovery kit is on, by a setting or by a variable. */}}
{{- define "coordinator.kitIsOn" -}}
{{- $recipients := index (.Values.settings | default dict) "recovery-kit-to" }}
{{- if contains "SECRET-KEY" (toString $recipients | upper) }}
  {{- fail "settings.recovery-kit-to holds a private key; give its public half" }}
{{- end }}
{{- range .Values.env }}
  {{- if eq (toString .name) "COORDINATOR_RECOVERY_KIT_TO" }}{{ $recipients = or .value .valueFrom $recipients }}{{ end }}
{{- end }}
{{- if $recipients }}true{{ end }}
{{- end }}

{{/*
The hostPath types of what the recovery kit reads, by path. Empty while the kit is off.

A mounted file keeps its old content when the node replaces it, so directories are mounted where that is possible. It is
not for /var/lib/kubelet: the pod would hold on to the volumes of all other pods. kubeadm rewrites the two files in place.
*/}}
{{- define "coordinator.kitPaths" -}}
{{- $host := include "coordinator.host" . | fromYaml }}
{{- $paths := dict }}
{{- if include "coordinator.kitIsOn" . }}
  {{- $live := list "/var/lib/kubelet/pods" "/var/lib/kubelet/plugins" }}
  {{- if $host.dataDir }}
    {{- $live = append $live (printf "%s/server/db" $host.dataDir) }}
    {{- $paths = dict
      (printf "%s/server" $host.dataDir) "Directory"
      (printf "/etc/rancher/%s" .Values.preset) "DirectoryOrCreate"
      "/etc/rancher/node" "DirectoryOrCreate" }}
  {{- else }}
    {{- $live = append $live "/var/lib/etcd" }}
    {{- $paths = dict
      "/etc/kubernetes" "Directory"
      "/var/lib/kubelet/config.yaml" "FileOrCreate"
      "/var/lib/kubelet/kubeadm-flags.env" "FileOrCreate"
      "/var/lib/kubelet/pki" "DirectoryOrCreate" }}
  {{- end }}
  {{- $paths = merge $paths (dict "/etc/systemd/system" "DirectoryOrCreate" "/etc/default" "DirectoryOrCreate") }}
  {{- range .Values.host.kitMounts }}
    {{- $path := .directory | default .file | clean }}
    {{- $below := printf "%s/" (trimSuffix "/" $path) }}
    {{- range $live }}
      {{- if or (hasPrefix $below (printf "%s/" .)) (hasPrefix (printf "%s/" .) $below) }}
        {{- fail (printf "host.kitMounts: %s overlaps %s, which holds live data; name only what the kit lacks" $path .) }}
      {{- end }}
    {{- end }}
    {{- range list "/etc/coordinator" "/opt/venv" "/tmp" "/usr/lib" "/usr/local/lib" }}
      {{- if hasPrefix $below (printf "%s/" .) }}
        {{- fail (printf "host.kitMounts: %s would hide the pod's own %s; name a path further down" $path .) }}
      {{- end }}
    {{- end }}
    {{- $paths = merge $paths (dict $path (empty .file | ternary "DirectoryOrCreate" "File")) }}
  {{- end }}
{{- end }}
{{- toYaml $paths }}
{{- end }}

{{/* The same, without the paths that another mount shows already. */}}
{{- define "coordinator.kitMounts" -}}
{{- $paths := include "coordinator.kitPaths" . | fromYaml }}
{{- $mounts := deepCopy $paths }}
{{- range $path, $_ := $paths }}
  {{- range $other, $_ := $paths }}
    {{- if hasPrefix (printf "%s/" $other) $path }}{{ $_ := unset $mounts $path }}{{ end }}
  {{- end }}
  {{- range include "coordinator.hostMounts" $ | fromYaml }}
    {{- if hasPrefix (printf "%s/" .path) (printf "%s/" $path) }}{{ $_ := unset $mounts $path }}{{ end }}
  {{- end }}
  {{- range $.Values.extraVolumeMounts }}
    {{- if eq (clean .mountPath) $path }}{{ $_ := unset $mounts $path }}{{ end }}
  {{- end }}
{{- end }}
{{- toYaml $mounts }}
{{- end }}
