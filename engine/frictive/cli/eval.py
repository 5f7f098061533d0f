"""`frictive eval KIND`"""

from frictive.cli.tasks import run_one

KINDS = {
    "judge": ("frictive.friction.eval_judge:EvalJudge", "two models' interventions, before a judge"),
    "reward": ("frictive.friction.eval_reward:EvalReward", "two models' interventions, by a reward model"),
    "roleplay": ("frictive.friction.eval_roleplay:EvalRoleplay", "simulated groups, with and without the agent"),
    "friction": ("frictive.friction.eval_friction:EvalFriction", "needless and missed interventions"),
    "scorer": ("frictive.friction.eval_friction:EvalScorer", "how well a friction scorer tells good from bad replies"),
    "attribution": ("frictive.retas.eval_attribution:EvalAttribution", "where a model places blame, from each role"),
    "arena": ("frictive.retas.eval_arena:EvalArena", "a seller's profit, with each way of reflecting"),
}


def main(arguments: list[str]) -> None:
    run_one("frictive eval", arguments, KINDS)
