"""The NMT study of Agnihotri 2019: which LSTM, optimizer, rate and decoding translate best?

python experiments/nmt_search.py --dry-run
python experiments/nmt_search.py --preset nmt-multi30k
"""

import argparse

import raybench

PRESETS = ["nmt-iwslt15", "nmt-wmt", "nmt-multi30k"]

# One range for both optimizers. It stops far below the rates at which the study's own SGD models did best.
AS_PUBLISHED = {"search.space.lr": {"linear": [1e-4, 0.1]}}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="It also takes the --out DIR, --set KEY=VALUE and --dry-run of `raybench run`.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--preset", choices=PRESETS, default=PRESETS[0], help="default: %(default)s")
    parser.add_argument("--as-published", action="store_true", help="draw every rate uniformly from 1e-4 to 0.1")
    options, others = parser.parse_known_args()
    published = AS_PUBLISHED | {"name": f"{options.preset}-as-published"}
    raybench.main(options.preset, published if options.as_published else {}, others)
