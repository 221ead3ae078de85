{{- define "kvtier.name" -}}
{{- ternary .Release.Name (printf "%s-kvtier" .Release.Name) (contains "kvtier" .Release.Name) -}}
{{- end -}}

{{- define "kvtier.selector" -}}
app.kubernetes.io/name: kvtier
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "kvtier.metadata" -}}
name: {{ include "kvtier.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "kvtier.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "kvtier.gatewaySelector" -}}
app.kubernetes.io/name: kvtier-gateway
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "kvtier.gatewayMetadata" -}}
name: {{ include "kvtier.name" . }}-gateway
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "kvtier.gatewaySelector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "kvtier.image" -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion -}}
{{- required "set image.repository to where you pushed the image" .Values.image.repository }}:{{ toJson $tag | trimAll `"` -}}
{{- end -}}

{{/* Not empty if gRPC is served over TCP. */}}
{{- define "kvtier.remote" -}}
{{- if or .Values.network.remote .Values.secrets.directory }}yes{{ end -}}
{{- end -}}

{{/* Takes a name and a size, and gives bytes. It reads sizes as the daemon does. */}}
{{- define "kvtier.bytes" -}}
{{- $size := last . -}}
{{- $text := ternary (toString $size) (toString (int64 $size)) (kindIs "string" $size) | lower | nospace -}}
{{- if not (regexMatch `^(\d+(\.\d+)?|\.\d+)([kmgtp]i?)?b?$` $text) -}}
{{- fail (printf "%s: %v is not a size; write it like 512MiB, 8GB or 0" (first .) $size) -}}
{{- end -}}
{{- $bytes := regexFind `^[\d.]+` $text | float64 -}}
{{- range until (get (dict "" 0 "k" 1 "m" 2 "g" 3 "t" 4 "p" 5) (regexFind "[kmgtp]" $text)) -}}
{{- $bytes = mulf $bytes (ternary 1024 1000 (contains "i" $text)) -}}
{{- end -}}
{{- int64 $bytes -}}
{{- end -}}

{{/* Refuses at once what would otherwise crash, or be ignored, on every node. */}}
{{- define "kvtier.check" -}}
{{- $config := .Values.config -}}
{{- $secrets := .Values.secrets -}}
{{- $owned := dict
  "listen" "socketDir and network" "http" "network" "bulk_port" "network.bulkPort"
  "advertise" "network" "socket_mode" "group" "data_dir" "dataDir" "disk_dirs" "diskDirs"
  "shutdown_timeout" "shutdownSeconds" "tokens_file" "secrets.tokens" "tls_cert" "secrets.tls"
  "tls_key" "secrets.tls" "tls_client_ca" "mutualTls" "tls_client_roles" "clientRoles"
  "directory" "secrets.directory" -}}
{{- range $key, $instead := $owned -}}
{{- if hasKey $config $key -}}
{{- fail (printf "the chart sets config.%s itself; use %s" $key $instead) -}}
{{- end -}}
{{- end -}}
{{- if or (dig "requests" "memory" "" .Values.resources) (dig "limits" "memory" "" .Values.resources) -}}
{{- fail "memory follows from config.host_memory and memoryOverhead; take it out of resources" -}}
{{- end -}}
{{- if lt (include "kvtier.bytes" (list "memoryOverhead" .Values.memoryOverhead) | int64) 536870912 -}}
{{- fail "memoryOverhead must be at least 512MiB" -}}
{{- end -}}
{{- if eq (clean .Values.socketDir) (clean .Values.dataDir) -}}
{{- fail "workers mount socketDir, so dataDir must be another folder" -}}
{{- end -}}
{{- range .Values.diskDirs -}}
{{- if has (clean .) (list (clean $.Values.socketDir) (clean $.Values.dataDir)) -}}
{{- fail "diskDirs must be other folders than socketDir and dataDir" -}}
{{- end -}}
{{- end -}}
{{- if and .Values.mutualTls (not $secrets.tls) -}}
{{- fail "mutualTls needs secrets.tls" -}}
{{- end -}}
{{- if and .Values.clientRoles (or $secrets.tokens (not .Values.mutualTls)) -}}
{{- fail "clientRoles needs mutualTls, and no secrets.tokens: a token names its own caller" -}}
{{- end -}}
{{- if and $secrets.directory (not $config.s3) -}}
{{- fail "secrets.directory needs config.s3" -}}
{{- end -}}
{{- if not (or $secrets.tokens .Values.mutualTls $config.allow_unauthenticated) -}}
{{- fail "other pods can reach the daemon's ports. Set secrets.tokens or mutualTls; or, on a network that you trust, config.allow_unauthenticated=true" -}}
{{- end -}}
{{- if and $secrets.tokens (not (or $secrets.tls $config.allow_plaintext_tokens)) -}}
{{- fail "tokens would cross the network unencrypted. Set secrets.tls; or, where the network itself encrypts, config.allow_plaintext_tokens=true" -}}
{{- end -}}
{{- end -}}

{{- define "kvtier.probe" -}}
httpGet:
  path: /healthz
  port: http
  scheme: {{ if .Values.secrets.tls }}HTTPS{{ else }}HTTP{{ end }}
timeoutSeconds: 5
{{- end -}}
