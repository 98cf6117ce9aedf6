# The paper's run, on a cluster of its own with the standing cluster's spec: kubectl apply -k cluster/kuberay/job
resources:
  - ../cluster
  - ray-job.yaml
replacements:
  - source: { kind: RayCluster, fieldPath: spec }
    targets:
      - select: { kind: RayJob }
        fieldPaths: [spec.rayClusterSpec]
patches:
  - target: { kind: RayCluster }
    patch: |-
      - { op: add, path: /metadata/annotations/config.kubernetes.io~1local-config, value: "true" }
