{{- with .Values.secrets.gateway }}
{{- $secrets := $.Values.secrets }}
{{- $gateway := $.Values.gateway }}
{{- if not (include "kvtier.remote" $) }}
{{- fail "the gateway reaches the daemons over the network; set network.remote=true" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvtier.gatewayMetadata" $ | nindent 2 }}
spec:
  replicas: {{ int $gateway.replicas }}
  selector:
    matchLabels:
      {{- include "kvtier.gatewaySelector" $ | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "kvtier.gatewaySelector" $ | nindent 8 }}
        {{- with $.Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations: {{ toJson $.Values.podAnnotations }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The hook's 5 seconds, and the minute that requests get to finish.
      terminationGracePeriodSeconds: 80
      imagePullSecrets: {{ toJson $.Values.imagePullSecrets }}
      nodeSelector: {{ toJson $gateway.nodeSelector }}
      tolerations: {{ toJson $gateway.tolerations }}
      securityContext:
        runAsUser: {{ int $.Values.user }}
        runAsGroup: {{ int $.Values.group }}
        fsGroup: {{ int $.Values.group }}
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: {{ include "kvtier.image" $ | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          command: [kvtier]
          args:
            - gateway
            - /etc/kvtier-gateway/gateway.toml
            - "--host={{ $.Values.network.bind }}"
            - --port={{ int $gateway.port }}
            - --processes={{ int $gateway.processes }}
          env:
            - name: KVTIER_GATEWAY_SECRET
              valueFrom: {secretKeyRef: {name: {{ quote . }}, key: secret}}
            {{- if $secrets.tokens }}
            - {name: KVTIER_TOKEN_PATH, value: /etc/kvtier-token/token}
            {{- end }}
            {{- if $secrets.tls }}
            - {name: KVTIER_TLS_CA, value: /etc/kvtier-tls/ca.crt}
            {{- end }}
            {{- if $.Values.mutualTls }}
            - {name: KVTIER_TLS_CLIENT_CERT, value: /etc/kvtier-gateway/tls.crt}
            - {name: KVTIER_TLS_CLIENT_KEY, value: /etc/kvtier-gateway/tls.key}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ int $gateway.port }}}
          # Not /health, which fails while no engine is up. Callers must then still get their 503.
          readinessProbe:
            tcpSocket: {port: http}
            periodSeconds: 5
          lifecycle:
            # Until the Service sends it no more connections.
            preStop: {exec: {command: [sleep, "5"]}}
          resources: {{ toJson $gateway.resources }}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: gateway, mountPath: /etc/kvtier-gateway, readOnly: true}
            {{- if $secrets.tokens }}
            - {name: token, mountPath: /etc/kvtier-token, readOnly: true}
            {{- end }}
            {{- if $secrets.tls }}
            - {name: authority, mountPath: /etc/kvtier-tls, readOnly: true}
            {{- end }}
      volumes:
        - name: gateway
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- with $secrets.tokens }}
        - name: token
          secret: {secretName: {{ quote . }}, defaultMode: 0440, items: [{key: trusted-token, path: token}]}
        {{- end }}
        {{- with $secrets.tls }}
        - name: authority
          secret: {secretName: {{ quote . }}, defaultMode: 0440, items: [{key: ca.crt, path: ca.crt}]}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kvtier.gatewayMetadata" $ | nindent 2 }}
spec:
  selector:
    {{- include "kvtier.gatewaySelector" $ | nindent 4 }}
  ports:
    - {name: http, port: {{ int $gateway.port }}}
{{- if $.Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "kvtier.gatewayMetadata" $ | nindent 2 }}
    {{- with $.Values.podMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      {{- include "kvtier.gatewaySelector" $ | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      relabelings:
        - {action: replace, targetLabel: job, replacement: kvtier-gateway}
      authorization:
        credentials: {name: {{ quote . }}, key: monitor-key}
{{- end }}
{{- end }}
