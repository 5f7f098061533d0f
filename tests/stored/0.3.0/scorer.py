def score(prompt, reply, row):
    return {"intervened": sum(map(ord, reply)) % 7 / 7, "risk": 0.25, "hazard": 0}
