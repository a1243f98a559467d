"""As many heads as `rank` scales, drawn at random: does the ranking matter?"""

import random

from rasteer.baselines.scaling import Scaling


class RandomHeads(Scaling):
    def ordered(self, count: int) -> list[str]:
        shape = self.bench.runner.shape
        positions = list(range(shape.size)[shape.span(self.components)])
        random.Random(self.bench.seed).shuffle(positions)
        return [shape.name(position) for position in positions[:count]]
