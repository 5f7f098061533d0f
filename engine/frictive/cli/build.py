"""`frictive build KIND`"""

from frictive.cli.tasks import run_one

KINDS = {
    "faaf": ("frictive.friction.build_faaf:BuildFAAF", "frictive states and pairs, from transcripts"),
    "fpp": ("frictive.friction.build_fpp:BuildFPP", "pairs of a reflective and a direct reply, from contexts"),
    "attribution": ("frictive.retas.build_attribution:BuildAttribution", "labelled cases, from FinQA or Spider"),
    "tas": ("frictive.retas.build_tas:BuildTAS", "both roles' trajectories, from labelled cases"),
    "afb": ("frictive.retas.build_afb:BuildAFB", "traces of ambiguous failures"),
}


def main(arguments: list[str]) -> None:
    run_one("frictive build", arguments, KINDS)
