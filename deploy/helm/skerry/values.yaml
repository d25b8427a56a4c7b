image:
  # Required. Build it from deploy/Dockerfile, and push it to a registry of yours.
  repository: ""
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# A Secret with the files that `skerry cluster init` makes. Each container is given only its own.
clusterSecret: skerry-cluster

database:
  # A Secret, and the key in it that holds a postgresql:// URL.
  secretName: skerry-database
  secretKey: url

objectStore:
  # Required: s3://BUCKET/PREFIX.
  url: ""
  # For a server other than Amazon's.
  endpoint: ""
  region: ""
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Without one, the controller uses
  # the identity of its service account.
  secretName: ""

tls:
  # A kubernetes.io/tls Secret. With it, the public ports serve only TLS, and follow its renewals.
  secretName: ""
  # Whether that Secret also has a ca.crt, because no public authority signed it.
  hasAuthority: false

# Where to send traces, such as http://jaeger.monitoring:4318/v1/traces.
tracesEndpoint: ""

# Any of docs/settings.md, for every service, such as `warm_slots: 8`.
settings: {}

# A ConfigMap to mount at /etc/skerry/files: for a file that a setting names, such as
# egress_ca_file, or for the database's sslrootcert.
filesConfigMap: ""

control:
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

api:
  replicas: 2
  resources: {requests: {cpu: 500m, memory: 256Mi}}
  service: {type: ClusterIP, annotations: {}}

e2b:
  # 0 leaves it out.
  replicas: 2
  resources: {requests: {cpu: 100m, memory: 128Mi}}
  service: {type: ClusterIP, annotations: {}}

controller:
  # One leads, and the others wait.
  replicas: 2
  resources: {requests: {cpu: 500m, memory: 512Mi}}
  serviceAccountAnnotations: {}

credential:
  replicas: 2
  resources: {requests: {cpu: 100m, memory: 128Mi}}

node:
  # On each machine: the pool, the guest and the node's identity.
  home: /var/lib/skerry-node
  # The kubelet does not count what VMs use, so keep other pods away with a taint.
  nodeSelector: {skerry/node: "true"}
  tolerations:
    - {key: skerry/node, operator: Exists}
  priorityClassName: ""
  # Before a pod stops, its sandboxes move to other nodes, or are suspended. Without this they go
  # on running, and the machine's next pod adopts them.
  drainOnShutdown: true
  drainSeconds: 900
  updateStrategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 1}}
  # For each of the six services.
  resources: {requests: {cpu: 100m, memory: 128Mi}}
