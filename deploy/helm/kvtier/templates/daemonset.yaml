{{- include "kvtier.check" . }}
{{- $secrets := .Values.secrets }}
{{- $network := .Values.network }}
{{- $remote := include "kvtier.remote" . }}
{{- $host := ternary (printf "[%s]" $network.bind) $network.bind (contains ":" $network.bind) }}
{{- $socket := "unix:///run/kvtier/kvtier.sock" }}
{{- $image := include "kvtier.image" . }}
{{- $gpu := include "kvtier.bytes" (list "config.gpu_memory" (.Values.config.gpu_memory | default 0)) | int64 }}
{{- $hostBytes := include "kvtier.bytes" (list "config.host_memory" .Values.config.host_memory) | int64 }}
{{- /* With the host tier off, chunks still pass through 256 MiB. */}}
{{- $bytes := add ($hostBytes | default 268435456) (include "kvtier.bytes" (list "memoryOverhead" .Values.memoryOverhead)) }}
{{- $memory := printf "%dMi" (div (add $bytes 1048575) 1048576) }}
{{- $drain := ternary (int .Values.drainSeconds) 0 (not (empty .Values.config.s3)) }}
{{- $owner := list "-o" (int .Values.user | toString) "-g" (int .Values.group | toString) }}
{{- $drives := list }}
{{- range $number, $_ := .Values.diskDirs }}
{{- $drives = append $drives (printf "/mnt/kvtier-drive-%d" $number) }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "kvtier.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "kvtier.selector" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    # No surge: only one daemon can hold a node's folders.
    rollingUpdate: {maxUnavailable: {{ toJson .Values.maxUnavailable }}, maxSurge: 0}
  template:
    metadata:
      labels:
        {{- include "kvtier.selector" . | nindent 8 }}
        {{- with .Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations:
        # Tenants come and go too often for a restart; `kvtier-admin reload` takes them up.
        checksum/config: {{ omit .Values.config "plans" "default_plan" "tenants" | toJson | sha256sum | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: {{ include "kvtier.name" . }}
      # A Service named kvtier would add KVTIER_* variables, which the daemon takes for settings.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add $drain .Values.shutdownSeconds 15 }}
      {{- if $network.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- if $gpu }}
      # For CUDA IPC with workers, which need both too.
      hostIPC: true
      hostPID: true
      {{- end }}
      {{- range $key := list "imagePullSecrets" "nodeSelector" "affinity" "tolerations" "priorityClassName" "runtimeClassName" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      securityContext:
        runAsUser: {{ int .Values.user }}
        runAsGroup: {{ int .Values.group }}
        fsGroup: {{ int .Values.group }}
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The kubelet makes a hostPath folder for root, and fsGroup does not apply to it.
        - name: folders
          image: {{ quote $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: {{ concat (list "install" "-d" "-m" "0750") $owner (list "/run/kvtier" "/var/lib/kvtier") $drives | toJson }}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN, FOWNER]}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 32Mi}
          volumeMounts:
            - {name: socket, mountPath: /run/kvtier}
            - {name: data, mountPath: /var/lib/kvtier}
            {{- range $number, $path := $drives }}
            - {name: drive-{{ $number }}, mountPath: {{ $path }}}
            {{- end }}
      containers:
        - name: kvtier
          image: {{ quote $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [kvtier]
          args:
            - serve
            - --config=/etc/kvtier/kvtier.toml
            - --data-dir=/var/lib/kvtier
            {{- with $drives }}
            - --disk-dirs={{ join "," . }}
            {{- end }}
            - --http={{ $host }}:{{ $network.httpPort }}
            {{- if $remote }}
            - --listen={{ $socket }},{{ $host }}:{{ $network.grpcPort }}
            - --bulk-port={{ $network.bulkPort }}
            {{- else }}
            - --listen={{ $socket }}
            {{- end }}
            {{- if $secrets.tokens }}
            - --tokens-file=/etc/kvtier-tokens/tokens
            {{- end }}
            {{- if $secrets.tls }}
            - --tls-cert=/etc/kvtier-tls/tls.crt
            - --tls-key=/etc/kvtier-tls/tls.key
            {{- end }}
            {{- if .Values.mutualTls }}
            - --tls-client-ca=/etc/kvtier-tls/ca.crt
            {{- end }}
            {{- if .Values.clientRoles }}
            - --tls-client-roles=/etc/kvtier/client-roles
            {{- end }}
          env:
            # For kvtier-admin, in the hook and under `kubectl exec`.
            - {name: KVTIER_ADDRESS, value: {{ quote $socket }}}
            {{- if $secrets.tokens }}
            # A file, since a variable would keep a token that has been replaced.
            - {name: KVTIER_TOKEN_PATH, value: /etc/kvtier-tokens/admin-token}
            {{- end }}
            {{- with $secrets.directory }}
            - name: KVTIER_DIRECTORY
              valueFrom: {secretKeyRef: {name: {{ quote . }}, key: url}}
            - name: KVTIER_ADVERTISE
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            {{- end }}
            {{- if $gpu }}
            # It shares the workers' GPUs, so it asks the scheduler for none.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
            {{- end }}
            {{- with .Values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- with $secrets.aws }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          ports:
            - {name: http, containerPort: {{ $network.httpPort }}}
            {{- if $remote }}
            - {name: grpc, containerPort: {{ $network.grpcPort }}}
            - {name: bulk, containerPort: {{ $network.bulkPort }}}
            {{- end }}
          startupProbe:
            {{- include "kvtier.probe" . | nindent 12 }}
            periodSeconds: 2
            failureThreshold: {{ div .Values.startupSeconds 2 }}
          readinessProbe:
            {{- include "kvtier.probe" . | nindent 12 }}
            periodSeconds: 5
          # Patient, since a restart costs all KV that is only in memory.
          livenessProbe:
            {{- include "kvtier.probe" . | nindent 12 }}
            periodSeconds: 10
            failureThreshold: 6
          {{- if $drain }}
          lifecycle:
            preStop:
              exec:
                command: [kvtier-admin, --timeout={{ $drain }}, drain]
          {{- end }}
          resources:
            {{- merge (dict "requests" (dict "memory" $memory) "limits" (dict "memory" $memory)) .Values.resources | toYaml | nindent 12 }}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: socket, mountPath: /run/kvtier}
            - {name: data, mountPath: /var/lib/kvtier}
            {{- range $number, $path := $drives }}
            - {name: drive-{{ $number }}, mountPath: {{ $path }}}
            {{- end }}
            # Whole folders: the kubelet never updates a file that is mounted by subPath.
            - {name: config, mountPath: /etc/kvtier, readOnly: true}
            {{- if $secrets.tokens }}
            - {name: tokens, mountPath: /etc/kvtier-tokens, readOnly: true}
            {{- end }}
            {{- if $secrets.tls }}
            - {name: tls, mountPath: /etc/kvtier-tls, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: socket
          hostPath: {path: {{ quote .Values.socketDir }}, type: DirectoryOrCreate}
        - name: data
          hostPath: {path: {{ quote .Values.dataDir }}, type: DirectoryOrCreate}
        {{- range $number, $path := .Values.diskDirs }}
        - name: drive-{{ $number }}
          hostPath: {path: {{ quote $path }}, type: DirectoryOrCreate}
        {{- end }}
        - name: config
          configMap: {name: {{ include "kvtier.name" . }}}
        {{- with $secrets.tokens }}
        - name: tokens
          secret:
            secretName: {{ quote . }}
            defaultMode: 0440
            items: [{key: tokens, path: tokens}, {key: admin-token, path: admin-token}]
        {{- end }}
        {{- with $secrets.tls }}
        - name: tls
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
