"""The long runs of Poulos 2024: do SGD and SGDM catch up when they get 20 epochs in place of 5?

python experiments/sgd_20_epochs.py --dry-run
python experiments/sgd_20_epochs.py --smoke
ray submit cluster/tpu.yaml experiments/sgd_20_epochs.py --start --tmux
"""

import raybench

if __name__ == "__main__":
    raybench.main("sgd-20-epochs", variants=[raybench.SMOKE, raybench.POULOS_2024])
