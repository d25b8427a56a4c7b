# A trial on one machine, with the PostgreSQL and the S3 server of storage.yaml.
image: {repository: localhost/skerry, tag: latest, pullPolicy: Never}

objectStore:
  url: s3://skerry
  endpoint: http://s3:8333
  secretName: skerry-s3

# Both workers see the whole machine.
settings:
  node_memory_mib: 4096
  pool_size_gib: 20
  warm_slots: 2

api: {replicas: 1}
e2b: {replicas: 1}
controller: {replicas: 1}
credential: {replicas: 1}
