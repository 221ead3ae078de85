image:
  # Required: where you pushed the image that deploy/Dockerfile builds.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The daemon's config file, with the keys of docs/settings.md. The chart sets the addresses,
# the paths and the secrets itself. A change restarts the pods one at a time, except to plans,
# default_plan and tenants: for those, run `kvtier-admin reload` in each pod once its files are new.
# Other pods reach the probes' port, so without secrets.tokens and secrets.tls, set
# allow_unauthenticated or allow_plaintext_tokens. With gpu_memory the image needs CuPy, and workers
# need hostIPC and hostPID.
config:
  host_memory: 8GiB
  disk_size: 64GiB
  log_format: json

# The memory request and limit are host_memory and this. The index takes about 1 KiB a chunk.
memoryOverhead: 2GiB
# Requests and limits of all but memory.
resources:
  requests:
    cpu: "1"

# Folders on the node. Workers mount the first. Put the second on NVMe. Both are given to the
# daemon's user, so neither may be a top-level folder, or hold anything else.
socketDir: /run/kvtier
dataDir: /var/lib/kvtier
# A folder on each of the node's drives, each of which takes config.disk_size. They are given to the
# daemon's user too. Without any, the disk tier lies in dataDir.
diskDirs: []
# The daemon's user and group. A worker must be in that group.
user: 10001
group: 10001

# The names of Secrets that you have made, in the release's namespace. Running pods follow changes
# to `tokens`, `tls` and the keys in `gateway.toml`. The rest need `kubectl rollout restart`.
secrets:
  # `tokens`, the tokens file; `admin-token`, one of its admins' tokens; for podMonitor,
  # `monitor-token`; and for the gateway, `trusted-token`.
  tokens: ""
  # `tls.crt` and `tls.key`; and `ca.crt`, for mutualTls, podMonitor or the gateway.
  tls: ""
  # Variables for S3, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
  aws: ""
  # `url`, like rediss://user:password@host:6379. It makes the nodes a fleet, and needs config.s3.
  directory: ""
  # It adds the gateway of docs/gateway.md: `gateway.toml`; `secret`, which the engines get as
  # KVTIER_GATEWAY_SECRET; for podMonitor, `monitor-key`, as in that file; and for mutualTls,
  # `tls.crt` and `tls.key`.
  gateway: ""
mutualTls: false
# With mutualTls and no secrets.tokens, a certificate's holder is a worker of the tenant `default`.
# These lines name it as more, like "acme trusted gateway.acme.svc". See docs/security.md.
# A pod that mounts socketDir is then an admin.
clientRoles: []

network:
  # Serve gRPC and the bulk socket to other machines. A fleet always does. A headless Service lists
  # the daemons. Connect to one pod's address, which under TLS the certificate must name.
  remote: false
  # Use "::" in an IPv6 cluster.
  bind: 0.0.0.0
  hostNetwork: false
  grpcPort: 7000
  bulkPort: 7001
  httpPort: 7002

# With secrets.gateway, a Deployment and a Service. It needs network.remote. The file names each
# backend's daemon by its address, which stays the node's only with network.hostNetwork.
gateway:
  # Each recognises only those conversations without an id that it has served itself.
  replicas: 1
  # Give it a core for each, and one more.
  processes: 4
  port: 8080
  resources:
    requests: {cpu: "5", memory: 2Gi}
  nodeSelector: {}
  tolerations: []

# How long a start may take: the daemon indexes its disk first.
startupSeconds: 600
# With S3, how long a stopping pod may spend on `kvtier-admin drain`. 0 leaves that out.
drainSeconds: 60
# How long it may then spend writing KV down.
shutdownSeconds: 25

# For the Prometheus operator. Under mutualTls, the daemon's certificate must also serve as a client's.
podMonitor:
  enabled: false
  # On the PodMonitor and the PrometheusRule, for your Prometheus to select them by.
  labels: {}
  # With TLS: a name in the daemon's certificate.
  serverName: ""
  # Makes a PrometheusRule: --set-file podMonitor.rules=deploy/monitoring/alerts.yml
  rules: ""

nodeSelector: {}
affinity: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
priorityClassName: ""
# With config.gpu_memory, unless NVIDIA's runtime is the node's default.
runtimeClassName: ""
maxUnavailable: 1
podAnnotations: {}
podLabels: {}
# For a cloud's workload identity, in place of secrets.aws.
serviceAccountAnnotations: {}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
