# GPUs on Google Cloud. It has never been launched. docs/scaling.md says how to use it, and the first lines of
# tpu.yaml say how to prepare the project.
#
# Set project_id, and from the project's root:
#
#   ray submit cluster/gpu.yaml experiments/full_mode.py --start --tmux
#   ray down cluster/gpu.yaml
#
# For other cards, change the lines marked TYPE. For another zone, change those marked ZONE.
#
#   resources           machineType
#   {CPU: 8, GPU: 1}    g2-standard-8    one L4
#   {CPU: 48, GPU: 4}   g2-standard-48   four L4s
#   {CPU: 12, GPU: 1}   a2-highgpu-1g    one A100
cluster_name: raybench-gpu

provider:
  type: gcp
  project_id: null # EDIT
  region: us-central1 # ZONE
  availability_zone: us-central1-a # ZONE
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

  # It gets a public address, by which it reaches the model hub.
  gpu:
    min_workers: 0
    resources: {CPU: 8, GPU: 1} # TYPE
    node_config:
      machineType: g2-standard-8 # TYPE
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 100
            diskType: zones/us-central1-a/diskTypes/pd-balanced # ZONE
            # Only its driver is used. torch brings its own CUDA.
            sourceImage: projects/deeplearning-platform-release/global/images/family/common-cu129-ubuntu-2204-nvidia-580
      metadata:
        items: [{key: install-nvidia-driver, value: "True"}]
      scheduling:
        onHostMaintenance: TERMINATE
        # EDIT: these two lines make it cheaper, and a run survives losing a machine.
        # provisioningModel: SPOT
        # instanceTerminationAction: DELETE
      # Ray gives a service account to the head alone, and workers need one for gs:// storage.
      serviceAccounts:
        - {email: default, scopes: ["https://www.googleapis.com/auth/devstorage.read_write"]}

# Only what builds the package is sent. A folder named raybench in the home folder would shadow it.
file_mounts:
  ~/raybench-source/raybench: ./raybench
  ~/raybench-source/cluster/install.sh: ./cluster/install.sh
  ~/raybench-source/pyproject.toml: ./pyproject.toml
  ~/raybench-source/README.md: ./README.md
  ~/raybench-source/LICENSE: ./LICENSE
  ~/raybench-source/constraints.txt: ./constraints.txt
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
  - &install bash ~/raybench-source/cluster/install.sh constraints.txt cluster RAYBENCH_DISK=500GB
worker_setup_commands:
  - *install
  - timeout 600 bash -c 'until nvidia-smi; do sleep 10; done' # the image may still be installing its driver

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
