# Machines that you already have, with CPUs or GPUs. It has never been launched. docs/scaling.md says how to use it.
#
# Each needs Linux, rsync, and python3 from 3.10 up with pip. They share no disk. The head reaches the others by ssh,
# and Ray copies your key to it for that. Change the lines marked EDIT, and from the project's root:
#
#   ray submit cluster/own-machines.yaml experiments/full_mode.py --start --tmux
#   ray down cluster/own-machines.yaml
cluster_name: raybench

# Ray finds each machine's processors and cards, and keeps all the machines in the cluster.
provider:
  type: local
  head_ip: head.example.org # EDIT
  worker_ips: [worker-1.example.org, worker-2.example.org] # EDIT

auth:
  ssh_user: me # EDIT
  ssh_private_key: ~/.ssh/raybench # EDIT: best a key that opens only these machines

idle_timeout_minutes: 5
upscaling_speed: 10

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
initialization_commands: []
setup_commands:
  # Variables for every shell follow, such as RAYBENCH_STORAGE=s3://BUCKET/FOLDER or RAYBENCH_DISK=200GB.
  - bash ~/raybench-source/cluster/install.sh constraints.txt cluster
head_setup_commands: []
worker_setup_commands: []

# The dashboard, which `ray job submit` needs, is on the head's loopback alone. Ray's other ports ask for a token.
auth_mode: token
head_start_ray_commands:
  - ray stop
  # Version 2 of Ray's autoscaler counts this head as one of the workers, and so starts one too few.
  - >-
    export RAY_enable_autoscaler_v2=0;
    ulimit -n hard; ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n hard; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
