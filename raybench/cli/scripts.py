"""What `raybench.main` adds to `raybench run`: a flag for each of a script's variants, and its choice of presets."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Any

from raybench.cli.arguments import add_run_arguments, script_parser
from raybench.spec.variants import Variant


def parse_arguments(spec: object, variants: Sequence[Variant]) -> Namespace:
    """Parses a script's command line. The result has those of `raybench run`, and the chosen `variants`."""
    parser = script_parser("Runs this experiment, or resumes it.")
    if isinstance(spec, list):
        parser.add_argument("--preset", dest="spec", choices=spec, default=spec[0], help="default: %(default)s")
    else:
        parser.set_defaults(spec=spec)
    for variant in variants:
        help_text = variant.about.replace("%", "%%")
        parser.add_argument(f"--{variant.name}", action="append_const", dest="variants", const=variant, help=help_text)
    parser.set_defaults(variants=[])
    add_run_arguments(parser)
    arguments = parser.parse_args()
    # Variants apply in the script's order, so that the order of the flags changes nothing.
    arguments.variants = [variant for variant in variants if variant in arguments.variants]
    return arguments


def merged_overrides(arguments: Namespace, script_overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the script's overrides, then those of the chosen variants, then those of --set. Later ones win.

    The variants' names are appended to the experiment's, so that each combination has its own results folder.
    """
    from raybench.spec import loading, overrides

    layers = [script_overrides, *(variant.overrides for variant in arguments.variants), overrides.parse(arguments.set)]
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            merged.pop(key, None)  # overrides are applied in order, so a repeated key moves to the end
            merged[key] = value
    if arguments.variants:
        name = loading.load(arguments.spec, merged).name
        merged["name"] = "-".join([name, *(variant.name for variant in arguments.variants)])
    return merged
