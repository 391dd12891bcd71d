{{- $host := include "coordinator.host" . | fromYaml }}
{{- $mounts := include "coordinator.hostMounts" . | fromYaml }}
{{- $kitMounts := include "coordinator.kitMounts" . | fromYaml }}
{{- $onSqlite := include "coordinator.onSqlite" . }}
{{- $hidesLiveData := and $host.dataDir (include "coordinator.kitIsOn" .) (not $onSqlite) }}
{{- $shares := include "coordinator.destinationVolumes" . | fromYaml }}
apiVersion: apps/v1
kind: {{ eq .Values.scope "node" | ternary "DaemonSet" "Deployment" }}
metadata:
  {{- include "coordinator.metadata" (list . .Release.Name) | nindent 2 }}
spec:
  {{- if eq .Values.scope "cluster" }}
  replicas: 1
  strategy: {type: Recreate}  # Two pods cannot share the host's port and state directory.
  {{- end }}
  selector:
    matchLabels:
      {{- include "coordinator.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "coordinator.selector" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- $checksum := dict "checksum/settings" (include "coordinator.settings" . | sha256sum) }}
        {{- merge $checksum .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ .Release.Name | quote }}
      hostNetwork: true
      dnsPolicy: {{ .Values.dnsPolicy }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: 40  # A stop can take 35 s.
      priorityClassName: {{ .Values.priorityClassName | quote }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: {{ $host.nodeRole }}, operator: Exists}
              {{- if $onSqlite }}
              - matchExpressions:
                  - {key: node-role.kubernetes.io/control-plane, operator: Exists}
              {{- end }}
      containers:
        - name: coordinator
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [serve]
          env:
            - name: HOST_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            - name: COORDINATOR_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: COORDINATOR_API_LISTEN
              value: {{ printf "%s:%v" .Values.api.address .Values.api.port | quote }}
            - name: KUBERNETES_LOCAL_PORT
              value: {{ $host.apiServerPort | quote }}
            - name: COORDINATOR_CONFIG
              value: /etc/coordinator/settings/config.yaml
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: https, containerPort: {{ .Values.api.port }}}
          startupProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 36
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 5
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          securityContext: {{ toJson .Values.securityContext }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: settings, mountPath: /etc/coordinator/settings, readOnly: true}
            - {name: secrets, mountPath: /etc/coordinator/secrets, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- range $path, $_ := $kitMounts }}
            - {name: kit-{{ sha256sum $path | trunc 8 }}, mountPath: {{ quote $path }}, readOnly: true}
            {{- end }}
            {{- if $hidesLiveData }}
            # It covers etcd's live data. It is writable, because the runtime makes the next mount points in it.
            - {name: no-live-data, mountPath: {{ printf "%s/server/db" $host.dataDir | quote }}}
            {{- end }}
            {{- range $name, $mount := $mounts }}
            - {name: {{ $name }}, mountPath: {{ $mount.path | quote }}, readOnly: {{ $mount.readOnly }}}
            {{- end }}
            {{- range $path, $volume := $shares }}
            - name: destination-{{ sha256sum $path | trunc 8 }}
              mountPath: {{ quote $path }}
              {{- if $volume.hostPath }}
              mountPropagation: HostToContainer  # So a share that the node mounts later appears in the pod.
              {{- end }}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: settings
          configMap: {name: {{ .Release.Name | quote }}}
        - name: secrets
          projected:
            defaultMode: 256  # 0400
            sources:
              - secret:
                  name: {{ include "coordinator.tokenSecret" . | quote }}
                  items: [{key: token, path: token}, {key: save-token, path: save-token}]
              - secret:
                  name: {{ include "coordinator.tlsSecret" . | quote }}
                  items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}, {key: ca.crt, path: ca.crt}]
              {{- range $setting, $source := .Values.secretSettings }}
              - secret:
                  name: {{ $source.name | quote }}
                  items: [{key: {{ $source.key | quote }}, path: {{ $setting }}}]
              {{- end }}
              {{- range $entry := .Values.destinations }}
              {{- range $key, $source := .secrets }}
              - secret:
                  name: {{ $source.name | quote }}
                  optional: true  # A missing Secret stops its destination, and not the pod.
                  items: [{key: {{ $source.key | quote }}, path: destinations/{{ $entry.name }}/{{ $key }}}]
              {{- end }}
              {{- end }}
        - name: tmp
          emptyDir: {}
        {{- range $path, $type := $kitMounts }}
        - name: kit-{{ sha256sum $path | trunc 8 }}
          hostPath: {path: {{ quote $path }}, type: {{ $type }}}
        {{- end }}
        {{- if $hidesLiveData }}
        - name: no-live-data
          emptyDir: {}
        {{- end }}
        {{- range $name, $mount := $mounts }}
        - name: {{ $name }}
          hostPath: {path: {{ $mount.path | quote }}, type: {{ $mount.type }}}
        {{- end }}
        {{- range $path, $volume := $shares }}
        - name: destination-{{ sha256sum $path | trunc 8 }}
          {{- toYaml $volume | nindent 10 }}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
