# EKS, with RDS and S3. Change the account, the region and the names.
#
# Sandboxes need a node group with KVM, such as m7i.metal-24xl, whose kernel has btrfs. Give it the
# label skerry/node=true and the taint skerry/node:NoSchedule.
image:
  repository: 111122223333.dkr.ecr.eu-west-1.amazonaws.com/skerry

objectStore:
  url: s3://example-skerry/objects
  region: eu-west-1

controller:
  # The role needs s3:ListBucket, and s3:GetObject, PutObject and DeleteObject under the prefix.
  serviceAccountAnnotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/skerry-controller

# For skerry.example.com, *.preview.example.com and *.sandboxes.example.com.
tls:
  secretName: skerry-tls

# With RDS's authorities, for a database URL that ends in
# ?sslmode=verify-full&sslrootcert=/etc/skerry/files/rds.pem
filesConfigMap: skerry-files

settings:
  vmm: firecracker
  preview_url: https://*.preview.example.com:7425
  e2b_domain: sandboxes.example.com:7426

api:
  replicas: 3
  # Private network load balancers, which pass TLS through.
  service: &service
    type: LoadBalancer
    annotations:
      service.beta.kubernetes.io/aws-load-balancer-type: external
      service.beta.kubernetes.io/aws-load-balancer-nlb-target-type: ip
      service.beta.kubernetes.io/aws-load-balancer-scheme: internal

e2b:
  service: *service

node:
  priorityClassName: system-node-critical
