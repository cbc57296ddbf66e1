"""The NMT study of Agnihotri 2019: which LSTM, optimizer, rate and decoding translate best?

python experiments/nmt_search.py --dry-run
python experiments/nmt_search.py --preset nmt-multi30k
"""

import raybench

# One range for both optimizers. It stops far below the rates at which the study's own SGD models did best.
AS_PUBLISHED = raybench.Variant(
    "as-published", "draw every rate uniformly from 1e-4 to 0.1", {"search.space.lr": {"linear": [1e-4, 0.1]}}
)

if __name__ == "__main__":
    raybench.main(["nmt-iwslt15", "nmt-wmt", "nmt-multi30k"], variants=[AS_PUBLISHED])
