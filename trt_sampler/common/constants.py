"""Values that several layers share."""

GREEDY_TEMPERATURE_THRESHOLD = 1e-4
"""A temperature below this is greedy. Both sides are compared in fp32, so 1e-4 itself samples."""

MAX_TEMPERATURE = 1e30
"""Kernels multiply by 1 / T, which must stay a normal fp32 number: -inf * 0 is NaN."""

BEAM_SEARCH_PAD_TOKEN = -1
"""Marks a dead beam, or a position that a beam has not reached."""

MAX_VOCAB_SIZE = 1 << 20
"""Token ids take 20 bits where the kernel packs them."""

MAX_SORTED = 2048
"""A row's sorted list in the kernel holds this many tokens, which bounds every "best n"."""

MAX_WATERMARK_CONTEXT = 64
WATERMARK_MEMORY = 8192  # a context that occurs again within so many tokens carries no mark

# The kernel compares these with the history token by token, while the rest of the batch waits.
MAX_MARKER = 64  # the tokens of a thinking tag, or of one of DRY's breakers
MAX_THINKING_FORCED = 512
MAX_REPEAT = 1024  # how far an n-gram ban or DRY compares tokens, which bounds the time of a step

NUMBERS_PER_DRAW = 256
"""The random numbers of one offset in the ops: more than a rejection loop of FlashInfer's consumes."""

STRIP = 32
"""How many adjacent tokens share a hash. It is part of the noise layout."""

PROPOSAL_SIZE = 64
"""The most tokens that a draft is drawn from. Twice as many make one more draft in a thousand stand."""

CHECKED_PROBS, PROBS_TOLERANCE = 512, 1 / 64
"""How many of a draft's probabilities are checked, and how far their sum may be from 1."""
