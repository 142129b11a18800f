// Attention masks as small programs, which every back end evaluates itself. Nothing is tabulated
// by length, so lengths and the query offset may be unknown until the kernel runs.
#ifndef TFBS_CORE_MASK_H_
#define TFBS_CORE_MASK_H_

#include "core/dropout.h"
#include "core/types.h"

namespace tfbs {

// A program is a list of nodes in postfix order: a leaf pushes a value onto a stack, and kAnd and
// kOr combine the top two. With i a query's position and j a key's, each leaf keeps these pairs:
enum class MaskKind : int32_t {
  kAnd,
  kOr,
  kBand,            // low <= j - i <= high
  kChunked,         // i / size and j / size differ by at most count
  kStrided,         // j % size >= size - count
  kGlobal,          // i < size or j < size
  kRandom,          // Shuffle(j / size) < count, among the keys' blocks, by the seed and i / size
  kBitmap,          // cell (i / size, j / size) of the bitmap at pool[offset]
  kNestedBitmap,    // likewise
  kRandomUnpadded,  // as kRandom, among the blocks before the padding that ends the keys
  kRandomEarlier,   // as kRandom, among the blocks up to i / size
  kDynamic,         // what that term of the DynamicMask does, on blocks of that size
};
// For a negative i, kChunked, the random kinds and the bitmaps keep nothing. A bitmap also keeps
// nothing outside itself.
//
// A bitmap is: its query length and key length, in positions; then, row by row, one word for each
// tile of 32 by 32 cells. That word is kEmptyTile, kFullTile, or the index in the pool of the
// tile's 32 rows, each a word with its first cell in bit 0.
//
// A nested bitmap has such a word for each region of 32 by 32 tiles instead. Its index is that of
// the words of the region's tiles, row by row. Equal regions share them, so long tables stay small.
inline constexpr int32_t kEmptyTile = -1, kFullTile = -2;

TFBS_INLINE bool IsBitmap(MaskKind kind) {
  return kind == MaskKind::kBitmap || kind == MaskKind::kNestedBitmap;
}

struct alignas(16) MaskNode {
  MaskKind kind;
  int32_t size, count, seed;

  // Bands, bitmaps and dynamic terms give `size` and `count` other meanings.
  TFBS_INLINE int32_t low() const { return size; }
  TFBS_INLINE int32_t high() const { return count; }
  TFBS_INLINE int32_t offset() const { return count; }
  TFBS_INLINE int32_t term() const { return count; }
};

inline constexpr int kMaskStack = 6;  // the most values that a program holds at once

// How much of a rectangle of scores a mask keeps. The values are chosen so that the bitwise & and |
// of two coverages give the coverage of the masks' & and |. kPartial is the cautious answer: such a
// rectangle may turn out to be empty or full.
enum Coverage : uint32_t { kEmpty = 0, kPartial = 1, kFull = 3 };

TFBS_INLINE Coverage Covers(bool any, bool all) { return any ? (all ? kFull : kPartial) : kEmpty; }

// First and last, both included.
struct Span {
  int32_t first, last;
};

// The bits from `first` to `last` of a word, as far as they lie in it.
TFBS_INLINE uint32_t BitRange(int64_t first, int64_t last) {
  if (first > last || first > 31 || last < 0) return 0;
  return (first > 0 ? ~0u << first : ~0u) & (last < 31 ? ~0u >> (31 - last) : ~0u);
}

// Where a pseudo-random permutation of [0, count) takes `index`. It permutes the range up to the
// next power of two, and repeats that until the result is below `count` (cycle walking).
TFBS_INLINE uint32_t Shuffle(uint32_t index, uint32_t count, uint32_t seed, uint32_t row) {
  int bits = 1;
  while (1u << bits < count) ++bits;
  const uint32_t key = Mix32<uint32_t>(Mix32<uint32_t>(seed) + row);
  do {
    TFBS_ROLLED
    for (uint32_t round = 0; round < 4; ++round) {
      const uint32_t salt = Mix32<uint32_t>(key + round * 0x9E3779B9u);
      const uint32_t odd_factor = (salt >> 16) | 1;
      index = (index * odd_factor + salt) & ((1u << bits) - 1);
      index ^= index >> ((bits + 1) / 2);
    }
  } while (index >= count);
  return index;
}

// A mask as the kernels get it. Classify says whether a whole rectangle of scores can be skipped,
// and Bits says which single pairs are kept.
struct MaskProgram {
  int32_t low, high;  // nothing is kept unless low <= j - i <= high
  int32_t programs;   // 0 if that band is the whole mask; else 1, or one for each head
  int32_t positions;  // how many query positions the bitmaps cover, or 0 if there is no bitmap
  const int32_t* starts;
  const MaskNode* nodes;
  const int32_t* pool;

  TFBS_INLINE bool Knows(int i) const { return positions == 0 || (i >= 0 && i < positions); }

  // `padding` counts the hidden keys at the end. `dynamic(term)` answers for a kDynamic leaf.
  template <class Dynamic>
  TFBS_INLINE Coverage Classify(int head, Span queries, Span keys, int key_length, int padding,
                                const Dynamic& dynamic) const {
    const Coverage band = ClassifyBand(low, high, queries, keys);
    if (band == kEmpty || programs == 0) return band;
    return static_cast<Coverage>(
        band & Evaluate(head, Classifier{pool, queries, keys, key_length, padding}, dynamic));
  }

  // Bit n says whether query position i sees key first + n. `first` is below the key length.
  template <class Dynamic>
  TFBS_INLINE uint32_t Bits(int head, int i, int first, int key_length, int padding,
                            const Dynamic& dynamic) const {
    const uint32_t band = BandBits(low, high, i, first) & BitRange(0, key_length - 1 - first);
    if (band == 0 || programs == 0) return band;
    return band & Evaluate(head, Row{pool, i, first, key_length, padding}, dynamic);
  }

 private:
  TFBS_INLINE static Coverage ClassifyBand(int64_t low, int64_t high, Span i, Span j) {
    return Covers(j.last >= i.first + low && j.first <= i.last + high,
                  j.first >= i.last + low && j.last <= i.first + high);
  }

  TFBS_INLINE static uint32_t BandBits(int64_t low, int64_t high, int i, int first) {
    return BitRange(i + low - first, i + high - first);
  }

  // The word of the tile, or of the region, that holds cell (row, 32 tile).
  TFBS_INLINE static int32_t TopWord(const int32_t* pool, const MaskNode& node, int row, int tile) {
    const int32_t* bitmap = pool + node.offset();
    const int shift = node.kind == MaskKind::kNestedBitmap ? 5 : 0;
    const int across = ((bitmap[1] - 1) / node.size / 32 >> shift) + 1;
    return bitmap[2 + (row / 32 >> shift) * across + (tile >> shift)];
  }

  // The word of cells (row, 32 tile) to (row, 32 tile + 31), which must exist.
  TFBS_INLINE static uint32_t Cells(const int32_t* pool, const MaskNode& node, int row, int tile) {
    int32_t code = TopWord(pool, node, row, tile);
    if (node.kind == MaskKind::kNestedBitmap && code >= 0) {
      code = pool[code + row / 32 % 32 * 32 + tile % 32];
    }
    return code == kEmptyTile ? 0 : code == kFullTile ? ~0u : pool[code + row % 32];
  }

  TFBS_INLINE static bool Drawn(const MaskNode& node, int row, int column, int key_length,
                                int padding) {
    const int keys = key_length - (node.kind == MaskKind::kRandom ? 0 : padding);
    const int last = node.kind == MaskKind::kRandomEarlier ? row : (keys - 1) / node.size;
    return column <= last &&
           Shuffle(column, last + 1, node.seed, row) < static_cast<uint32_t>(node.count);
  }

  // Evaluates a leaf on a rectangle of queries i and keys j, to a Coverage.
  struct Classifier {
    const int32_t* pool;
    Span i, j;
    int key_length, padding;

    TFBS_INLINE uint32_t operator()(const MaskNode& node) const {
      const int size = node.size;
      if (node.kind == MaskKind::kBand) return ClassifyBand(node.low(), node.high(), i, j);
      if (node.kind == MaskKind::kGlobal) {
        return Covers(i.first < size || j.first < size, i.last < size || j.last < size);
      }
      const Span columns{j.first / size, j.last / size};
      if (node.kind == MaskKind::kStrided) {
        const bool wraps = columns.first != columns.last;
        return Covers(node.count > 0 && (wraps || j.last % size >= size - node.count),
                      node.count >= size || (!wraps && j.first % size >= size - node.count));
      }
      if (i.last < 0) return kEmpty;
      Span rows{i.first < 0 ? 0 : i.first / size, i.last / size};
      bool any = false, all = i.first >= 0;
      if (node.kind == MaskKind::kChunked) {
        return Covers(
            rows.first - columns.last <= node.count && columns.first - rows.last <= node.count,
            all && columns.last - rows.first <= node.count &&
                rows.last - columns.first <= node.count);
      }
      if (IsBitmap(node.kind) && i.last >= pool[node.offset()]) {
        if (i.first >= pool[node.offset()]) return kEmpty;
        rows.last = (pool[node.offset()] - 1) / size, all = false;
      }
      TFBS_ROLLED
      for (int row = rows.first; row <= rows.last && (all || !any); ++row) {
        if (!IsBitmap(node.kind)) {
          TFBS_ROLLED
          for (int column = columns.first; column <= columns.last && (all || !any); ++column) {
            const bool kept = Drawn(node, row, column, key_length, padding);
            any |= kept, all &= kept;
          }
          continue;
        }
        TFBS_ROLLED
        for (int tile = columns.first / 32; tile <= columns.last / 32 && (all || !any); ++tile) {
          const uint32_t asked = BitRange(columns.first - 32 * tile, columns.last - 32 * tile);
          const uint32_t kept = Cells(pool, node, row, tile) & asked;
          any |= kept != 0, all &= kept == asked;
          // The rest of an empty or full region is the same.
          if (node.kind == MaskKind::kNestedBitmap && TopWord(pool, node, row, tile) < 0)
            tile |= 31;
        }
      }
      return Covers(any, all);
    }
  };

  // Evaluates a leaf for one query and the 32 keys from `first` on, to a bit for each key.
  struct Row {
    const int32_t* pool;
    int i, first, key_length, padding;

    TFBS_INLINE uint32_t operator()(const MaskNode& node) const {
      const int size = node.size;
      if (node.kind == MaskKind::kBand) return BandBits(node.low(), node.high(), i, first);
      if (node.kind == MaskKind::kGlobal) return i < size ? ~0u : BitRange(0, size - 1 - first);
      if (node.kind != MaskKind::kStrided && i < 0) return 0;
      const int row = i / size;
      if (IsBitmap(node.kind)) {
        if (i >= pool[node.offset()]) return 0;
        if (size == 1 && first % 32 == 0) return Cells(pool, node, row, first / 32);
      }
      // The rest go block by block.
      uint32_t bits = 0;
      int column = first / size;
      TFBS_ROLLED
      for (int start = column * size - first; start < 32 && first + start < key_length;
           start += size) {
        int skipped = 0;  // how many keys at the start of this block are hidden
        if (node.kind == MaskKind::kStrided) {
          skipped = node.count < size ? size - node.count : 0;
        } else if (node.kind == MaskKind::kChunked) {
          if (column - row > node.count || row - column > node.count) skipped = size;
        } else if (!IsBitmap(node.kind)) {
          if (!Drawn(node, row, column, key_length, padding)) skipped = size;
        } else {
          const uint32_t cells = Cells(pool, node, row, column / 32);
          if (((cells >> (column % 32)) & 1) == 0) skipped = size;
        }
        bits |= BitRange(start + skipped, start + size - 1);
        ++column;
      }
      return bits;
    }
  };

  // Runs a head's program. The top of the stack is always element 0 and the values move instead,
  // because a GPU can keep an array in registers only if its indices are constants.
  template <class Leaf, class Dynamic>
  TFBS_INLINE uint32_t Evaluate(int head, const Leaf& leaf, const Dynamic& dynamic) const {
    uint32_t stack[kMaskStack] = {};
    const int32_t* range = starts + (programs > 1 ? head : 0);
    TFBS_ROLLED
    for (int n = range[0]; n < range[1]; ++n) {
      const MaskNode node = nodes[n];
      if (node.kind > MaskKind::kOr) {
        for (int k = kMaskStack - 1; k > 0; --k) stack[k] = stack[k - 1];
        stack[0] = node.kind == MaskKind::kDynamic ? dynamic(node.term()) : leaf(node);
      } else {
        stack[0] = node.kind == MaskKind::kAnd ? stack[0] & stack[1] : stack[0] | stack[1];
        for (int k = 1; k < kMaskStack - 1; ++k) stack[k] = stack[k + 1];
      }
    }
    return stack[0];
  }
};

}  // namespace tfbs

#endif  // TFBS_CORE_MASK_H_
