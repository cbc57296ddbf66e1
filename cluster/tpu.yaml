# TPUs on Google Cloud. It has never been launched. docs/scaling.md says how to use it.
#
# You need ssh, rsync, the environment of `make install`, and:
#
#   gcloud auth application-default login
#   gcloud services enable --project PROJECT {compute,tpu,iam,cloudresourcemanager}.googleapis.com
#
# The project needs quota in this file's zone, and must allow ssh keys in its metadata (no OS Login). Ray gives the
# head a service account that can create machines, so your own account must be able to grant roles.
#
# Set project_id, and from the project's root:
#
#   ray submit cluster/tpu.yaml experiments/full_mode.py --start --tmux
#   ray down cluster/tpu.yaml
#
# While it is up:
#
#   ray exec cluster/tpu.yaml 'ray status'                                        # why no worker comes
#   ray exec cluster/tpu.yaml 'raybench doctor optimizer-study'                   # set min_workers to 1 for this
#   ray exec cluster/tpu.yaml -p 5000 'raybench ui results/full-mode --port 5000'
#
# Ray's warning that a mount "refers to a file" concerns Docker, which is not used here. Ray forgets a preempted TPU
# without deleting it: find those with `gcloud compute tpus tpu-vm list --zone ZONE`.
#
# With a bucket as storage, put it in the cluster's region. Workers run as the project's default Compute Engine
# account, which in some organizations has no roles until you give it one:
#
#   gcloud storage buckets add-iam-policy-binding gs://BUCKET --role roles/storage.objectAdmin \
#     --member serviceAccount:PROJECT_NUMBER-compute@developer.gserviceaccount.com
#
# Workers download a metric's model themselves. For a gated one, run `hf auth login` on the head, and list
# ~/.cache/huggingface/token under cluster_synced_files.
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
  # A tmux that is still running keeps its old variables, so end it after a change.
  - &install bash ~/raybench-source/cluster/install.sh constraints-xla.txt tpu,cluster RAYBENCH_DISK=500GB
worker_setup_commands:
  - *install

# The dashboard, which `ray job submit` needs, is on the head's loopback alone. Ray's other ports ask for the
# token that `ray up` copies from your ~/.ray/auth_token.
auth_mode: token
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
