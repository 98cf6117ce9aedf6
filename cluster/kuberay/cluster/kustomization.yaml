# A standing cluster: kubectl apply -k cluster/kuberay/cluster
resources:
  - ray-cluster.yaml
