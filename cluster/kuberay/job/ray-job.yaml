apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: yoloformer-paper
spec:
  entrypoint: bash /opt/yoloformer/cluster/reproduce-paper.sh s3://BUCKET/yoloformer --workers 32:64
  # If the head is lost, the job runs again on a new cluster and resumes. A diverged run only repeats its message.
  backoffLimit: 5
  shutdownAfterJobFinishes: true
  rayClusterSpec: {}
