# Ray's VM launcher, from a machine inside the VPC: ray get-auth-token --generate && ray up cluster/aws.yaml
# Fill in the values in capitals. The instance profiles give access to the bucket.
cluster_name: yoloformer
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  use_internal_ips: true
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/KEY_PAIR.pem

docker:
  image: registry.example.com/yoloformer:0.1.0
  container_name: yoloformer

file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token

head_node_type: head
available_node_types:
  head:
    resources: { CPU: 0 }
    node_config:
      <<: &node
        ImageId: AMI_WITH_DOCKER_AND_NVIDIA_DRIVER
        KeyName: KEY_PAIR
        NetworkInterfaces:
          - { DeviceIndex: 0, SubnetId: PRIVATE_SUBNET, Groups: [SECURITY_GROUP], AssociatePublicIpAddress: false }
        BlockDeviceMappings:
          - { DeviceName: /dev/sda1, Ebs: { VolumeSize: 300 } }
      InstanceType: m6i.2xlarge
      IamInstanceProfile: { Name: HEAD_PROFILE }
  gpu:
    min_workers: 0
    max_workers: 8
    resources: { CPU: 96, GPU: 8 }
    node_config:
      <<: *node
      InstanceType: p4d.24xlarge
      IamInstanceProfile: { Name: WORKER_PROFILE }
      InstanceMarketOptions: { MarketType: spot }

setup_commands: []
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token ray start --head --port 6379 --autoscaling-config ~/ray_bootstrap_config.yaml --dashboard-host 127.0.0.1
worker_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token ray start --address "$RAY_HEAD_IP:6379"
