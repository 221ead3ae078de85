apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kvtier.metadata" . | nindent 2 }}
data:
  kvtier.toml: |
    {{- merge (dict "socket_mode" "group" "shutdown_timeout" .Values.shutdownSeconds) .Values.config | toToml | nindent 4 }}
  {{- with .Values.clientRoles }}
  client-roles: |
    {{- join "\n" . | nindent 4 }}
    {{- $name := $.Values.podMonitor.serverName }}
    {{- $isNamed := false }}
    {{- range . }}{{ $isNamed = or $isNamed (hasSuffix (print " " $name) .) }}{{ end }}
    {{- if and $.Values.podMonitor.enabled (not $isNamed) }}
    # Prometheus shows the daemon's own certificate.
    default monitor {{ $name }}
    {{- end }}
  {{- end }}
