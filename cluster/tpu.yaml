# TPUs on Google Cloud. It has never been launched: docs/clusters.md says what was tried, and has the whole way.
#
# Set project_id, and from the project's root:
#
#   ray submit cluster/tpu.yaml experiments/full_mode.py --start --tmux
#   ray down cluster/tpu.yaml
#
# For another TPU, change the lines marked TYPE:
#
#   region        availability_zone   resources            acceleratorType   runtimeVersion
#   us-central2   us-central2-b       {CPU: 240, TPU: 4}   v4-8              tpu-ubuntu2204-base
#   us-west4      us-west4-a          {CPU: 112, TPU: 4}   v5litepod-4       v2-alpha-tpuv5-lite
#   us-east5      us-east5-b          {CPU: 180, TPU: 4}   v6e-4             v2-alpha-tpuv6e
cluster_name: raybench-tpu

provider:
  type: gcp
  project_id: null # EDIT
  region: us-central2 # TYPE
  availability_zone: us-central2-b # TYPE
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

max_workers: 1 # EDIT for more machines: a run takes all that it can use
idle_timeout_minutes: 5
upscaling_speed: 10

head_node_type: head
available_node_types:
  # It runs the script and trains nothing. It holds the corpora, a model, a few processes a slot, and the checkpoints.
  head:
    resources: {CPU: 8}
    node_config:
      machineType: n2-highmem-8
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 1000 # a disk's speed grows with its size
            sourceImage: projects/ubuntu-os-cloud/global/images/family/ubuntu-2204-lts

  # One host. It gets a public address, by which it reaches the model hub, and the project's default service account.
  tpu:
    min_workers: 0
    resources: {CPU: 240, TPU: 4} # TYPE
    node_config:
      acceleratorType: v4-8 # TYPE
      runtimeVersion: tpu-ubuntu2204-base # TYPE
      schedulingConfig: {preemptible: false} # EDIT: true is cheaper, and a run survives losing a host
      serviceAccount: {scope: ["https://www.googleapis.com/auth/cloud-platform"]}

# Only what builds the package is sent. A folder named raybench in the home folder would shadow it.
file_mounts:
  ~/raybench-source/raybench: ./raybench
  ~/raybench-source/cluster/install.sh: ./cluster/install.sh
  ~/raybench-source/pyproject.toml: ./pyproject.toml
  ~/raybench-source/README.md: ./README.md
  ~/raybench-source/LICENSE: ./LICENSE
  ~/raybench-source/constraints-xla.txt: ./constraints-xla.txt
rsync_exclude: [__pycache__, checkpoints] # also when results are fetched
rsync_filter: []
cluster_synced_files: []
file_mounts_sync_continuously: false

# Ray fills in what is left out with an old wheel and an open dashboard, so every key is stated.
docker: {}
initialization_commands:
  # Ray gives commands a terminal, so without these variables apt may wait for an answer to a dialog.
  - >-
    python3 -m pip --version ||
    (sudo apt-get update && sudo env DEBIAN_FRONTEND=noninteractive NEEDRESTART_MODE=l
    apt-get -o DPkg::Lock::Timeout=600 install -y python3-pip)
setup_commands: [] # the autoscaler would run these twice on each worker
head_setup_commands:
  # To keep results beyond the head's life, add RAYBENCH_STORAGE=gs://BUCKET/FOLDER to this line.
  - &install bash ~/raybench-source/cluster/install.sh constraints-xla.txt tpu,cluster RAYBENCH_DISK=500GB
worker_setup_commands:
  - *install

# The dashboard, which `ray job submit` needs, is on the head's loopback alone. Ray's other ports ask for a token.
auth_mode: token
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
