"""What `raybench.main` adds to `raybench run`: a script's variants as flags, and its choice of presets."""

import sys
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Mapping, Sequence
from typing import Any

from raybench.cli.arguments import experiment_parser
from raybench.spec.variants import Variant


def parse(spec: object, variants: Sequence[Variant]) -> Namespace:
    about = sys.modules["__main__"].__doc__ or "Runs this experiment, or resumes it."
    parser = ArgumentParser(description=about, allow_abbrev=False, formatter_class=RawDescriptionHelpFormatter)
    if isinstance(spec, list):
        parser.add_argument("--preset", dest="spec", choices=spec, default=spec[0], help="default: %(default)s")
    else:
        parser.set_defaults(spec=spec)
    for variant in variants:
        about = variant.about.replace("%", "%%")
        parser.add_argument(f"--{variant.name}", action="append_const", dest="chosen", const=variant, help=about)
    arguments = experiment_parser(parser).parse_args()
    # The script's order counts, so that the order of the flags changes nothing.
    arguments.chosen = [variant for variant in variants if variant in (getattr(arguments, "chosen", None) or [])]
    return arguments


def changes(arguments: Namespace, own: Mapping[str, Any]) -> dict[str, Any]:
    """The script's own overrides, then its chosen variants', then the command line's."""
    from raybench.spec import loading, overrides

    merged: dict[str, Any] = {}
    for layer in [own, *(variant.overrides for variant in arguments.chosen), overrides.parse(arguments.set)]:
        merged = {key: value for key, value in merged.items() if key not in layer} | dict(layer)
    if arguments.chosen:
        name = loading.load(arguments.spec, merged).name
        merged["name"] = "-".join([name, *(variant.name for variant in arguments.chosen)])
    return merged
