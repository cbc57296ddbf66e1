"""Prints the test scores of one or more results folders, as mean ± standard deviation over seeds.

python analysis/summary.py results/quickstart
"""

import argparse

import raybench
from raybench.report.summary import summary

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", metavar="DIR")
    try:
        print(*(summary(raybench.load_results(folder)) for folder in parser.parse_args().folders), sep="\n\n")
    except raybench.BadInput as error:
        parser.error(str(error))
