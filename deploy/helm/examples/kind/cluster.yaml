# For `kind create cluster --config`. The machine needs KVM, and the modules btrfs, loop and tun.
apiVersion: kind.x-k8s.io/v1alpha4
kind: Cluster
nodes:
  - role: control-plane
  - role: worker
    labels: {skerry/node: "true"}
  - role: worker
    labels: {skerry/node: "true"}
