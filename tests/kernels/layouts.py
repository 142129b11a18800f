"""Block layouts for tests, written apart from the package's own."""

import dataclasses

import numpy as np

MAGIC = int.from_bytes(b"BSLY", "little")


@dataclasses.dataclass
class Layout:
    mask: np.ndarray
    block: tuple[int, int]
    shape: tuple[int, int]
    places: np.ndarray | None = None  # of each block in the weights, if not in row-major order

    @classmethod
    def of(cls, mask, block, overhang=(0, 0)):
        mask = np.asarray(mask, bool)
        block = (block, block) if isinstance(block, int) else block
        shape = tuple(n * b - cut for n, b, cut in zip(mask.shape, block, overhang, strict=True))
        return cls(mask, block, shape)

    @classmethod
    def random(cls, rng, grid, block, density=0.5, overhang=(0, 0)):
        """The last block is always there, so that an overhang is met."""
        mask = rng.random(grid) < density
        mask[-1, -1] = True
        return cls.of(mask, block, overhang)

    @property
    def weight_shape(self):
        return (int(self.mask.sum()), *self.block)

    def words(self):
        starts = np.cumsum([0, *self.mask.sum(axis=1)])
        header = [MAGIC, 1, *self.shape, *self.block, self.weight_shape[0]]
        order = [] if self.places is None else self.places
        return np.concatenate([header, starts, np.nonzero(self.mask)[1], order]).astype("<i4")

    def encode(self):
        """The `layout` attribute."""
        return self.words().tobytes()

    def _padded(self, leading, dtype, fill):
        """A matrix of whole blocks, and a view of it as [..., block row, block column, r, c]."""
        (m, n), (r, c) = self.mask.shape, self.block
        matrix = np.full((*leading, m * r, n * c), fill, dtype)
        return matrix, matrix.reshape(*leading, m, r, n, c).swapaxes(-3, -2)

    def unpack(self, blocks):
        matrix, tiles = self._padded(blocks.shape[:-3], blocks.dtype, 0)
        tiles[..., self.mask, :, :] = (
            blocks if self.places is None else blocks[..., self.places, :, :]
        )
        return matrix[..., : self.shape[0], : self.shape[1]]

    def pack(self, dense, overhang=0):
        matrix, tiles = self._padded(dense.shape[:-2], dense.dtype, overhang)
        matrix[..., : self.shape[0], : self.shape[1]] = dense
        order = slice(None) if self.places is None else np.argsort(self.places)
        return np.ascontiguousarray(tiles[..., self.mask, :, :][..., order, :, :])

    def weights(self, rng, dtype, taps=()):
        """Random blocks that keep a product near unit size. Their overhang is NaN."""
        fan_in = max(1, self.mask.sum() / max(1, self.mask.shape[1])) * self.block[0]
        blocks = rng.standard_normal((*taps, *self.weight_shape), np.float32) / fan_in**0.5
        blocks[..., ~self.inside()] = np.nan
        return blocks.astype(dtype)

    def inside(self):
        """Which elements of the blocks lie within the matrix."""
        return self.pack(np.ones(self.shape, bool))
