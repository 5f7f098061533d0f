# Model-written sentences for scripted members. No sentence under "new" is used for training.
shared:
  seen:
    openings: ["", "", "", "", "", "", "so ", "well, ", "okay, ", "hmm, ", "honestly, ", "look, ", "right, ", "I mean, "]
    after_checking:
      - "I checked, and "
      - "my mistake: "
      - "I was wrong, "
      - "on a second look, "
      - "oops, sorry, "
      - "I take it back: "
    small_talk:
      - hi everyone.
      - hello!
      - this is harder than it looks.
      - who is writing this down?
      - we have 10 minutes left.
      - sorry, I missed that.
      - no, I have not done this before.
      - let's keep going.
      - I disagree that this is easy.
      - wait, my pen ran out.
      - is it 20 past already?
      - nice, we are getting there.
  new:
    openings: ["", "", "", "anyway, ", "if you ask me, ", "frankly, "]
    after_checking:
      - "having redone it, "
      - "I stand corrected: "
      - "scratch what I said, "
    small_talk:
      - good morning, all.
      - could someone open a window?
      - lunch is in 30 minutes.
      - but we are a decent team.
      - hold on, my phone is ringing.
weights:
  seen:
    claims:
      any:
        - "{subject} is {answer} g."
        - "{subject} weighs {answer} g."
        - "I think {subject} is {answer}."
        - "the {subject} block is {answer} grams."
        - "I got {answer} g for {subject}."
        - "{answer} for {subject}."
        - "{subject} must be {answer}!"
        - "put {subject} down as {answer}."
        - "I'd say {answer} grams for the {subject} one."
        - "{subject} feels like {answer} g to me."
        - "my notes have {subject} at {answer}."
        - "it's {answer} g for {subject}, surely."
        - "the scale gave {answer} for {subject}."
        - "{subject} comes to {answer} grams."
        - "I'm sure that {subject} is {answer} g."
        - "write {answer} next to {subject}."
        - "{subject}: {answer} g."
        - "we can call {subject} {answer}."
        - "{answer} g is what {subject} weighs."
        - "the weight of {subject} is {answer}."
        - "{subject} seems to be about {answer} g."
        - "I measured {subject} at {answer} grams."
        - "for {subject}, I have {answer}."
        - "{subject} should be {answer}, I believe."
        - "my guess is {answer} g for {subject}."
        - "that makes {subject} {answer} g."
        - "{subject} equals {answer} grams."
        - "I found {subject} to be {answer} g."
        - "let's go with {answer} for {subject}."
        - "the {subject} one? It's {answer}."
        - "{answer} grams, that's {subject}."
        - "{subject} has to weigh {answer}, no doubt."
    small_talk:
      - pass me the {subject} one.
      - where is {subject}?
      - I like the {subject} block.
      - "{subject} is on the table."
      - the balance is wobbly.
      - red is 10 g, as they told us.
  new:
    claims:
      any:
        - "{subject} tips the pans at {answer} grams."
        - "I reckon we're looking at {answer} with {subject}."
        - "by my count {subject} works out to {answer} g."
        - "mark the {subject} cube as {answer}, please."
        - "{answer} g sounds correct regarding {subject}."
        - "I'd bet money on {subject} being {answer}."
        - "our {subject} piece has a mass of {answer} grams."
        - "as far as I can tell, {answer} fits {subject}."
        - "{subject} clocks in around {answer} g."
        - "the answer under {subject} ought to read {answer}."
        - "when I tried {subject}, it showed {answer}."
        - "exactly {answer} grams in the case of {subject}."
    small_talk:
      - somebody dropped {subject} on the floor.
      - the paint on {subject} is chipped.
      - these pans need cleaning.
wason:
  seen:
    claims:
      "Yes":
        - "we must turn {subject}."
        - "turn over {subject}."
        - "I would flip {subject}."
        - "{subject} has to be turned."
        - "we need to see the back of {subject}."
        - "{subject} matters."
        - "I pick {subject}."
        - "{subject} could break the rule."
        - "let's include {subject}."
        - "we can't skip {subject}."
        - "{subject} is needed."
        - "yes to {subject}."
      "No":
        - "we must not turn {subject}."
        - "leave {subject} alone."
        - "I would skip {subject}."
        - "{subject} can stay as it is."
        - "we don't need the back of {subject}."
        - "{subject} tells us nothing."
        - "I drop {subject}."
        - "{subject} can't break the rule."
        - "let's ignore {subject}."
        - "turning {subject} is useless."
        - "{subject} is not needed."
        - "no to {subject}."
    small_talk:
      - is that card {subject}?
      - "{subject} is on the left."
      - the rule is about vowels.
  new:
    claims:
      "Yes":
        - "it is essential to look under {subject}."
        - "my vote goes to checking {subject}."
        - "{subject} belongs on our list."
        - "we ought to reveal {subject}."
        - "{subject} is worth a move."
      "No":
        - "it is pointless to look under {subject}."
        - "my vote goes against checking {subject}."
        - "{subject} is irrelevant here."
        - "we ought to forget about {subject}."
        - "{subject} is not worth a move."
    small_talk:
      - the corner of {subject} is bent.
      - these cards are tiny.
