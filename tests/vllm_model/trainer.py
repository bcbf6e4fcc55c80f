"""A worker extension, through which tests change weights in place as training frameworks do."""


class Trainer:
    def roll_embeddings(self, rows):
        """Through `.data`, which torch does not count as a write, and none of vLLM's own methods."""
        weight = self.get_model().model.embed_tokens.weight
        weight.data.copy_(weight.data.roll(int(rows), 0))
