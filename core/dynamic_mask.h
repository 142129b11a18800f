// Masks that are tensors. Before a pass, a back end packs them into bits and classifies each tile
// of 32 by 32 pairs, so that finding the tiles costs no more than it does under a formula.
#ifndef TFBS_CORE_DYNAMIC_MASK_H_
#define TFBS_CORE_DYNAMIC_MASK_H_

#include "core/mask.h"

namespace tfbs {

// `keep` is bool [terms, examples, heads, rows, columns] of blocks. Each size but the first is
// either whole or 1. A query's row goes by its index, whatever its position.
struct DynamicMask {
  Input keep;  // optional
  int32_t block_size;
  int64_t terms, examples, heads;
  int32_t rows, columns;
  int32_t query_length, key_length;
  // Workspace. A plane is one term, example and head.
  uint32_t* words;     // [planes, rows, key_tiles], a bit for each key
  uint8_t* coverages;  // [planes, query_tiles, key_tiles]

  TFBS_INLINE int64_t planes() const { return keep ? terms * examples * heads : 0; }
  TFBS_INLINE int key_tiles() const { return (key_length + 31) / 32; }
  TFBS_INLINE int query_tiles() const { return rows == 1 ? 1 : (query_length + 31) / 32; }
  TFBS_INLINE int64_t num_words() const { return planes() * rows * key_tiles(); }
  TFBS_INLINE int64_t num_tiles() const { return planes() * query_tiles() * key_tiles(); }

  // Fills one tile's coverage, and the words of the rows that start in it.
  TFBS_INLINE void Prepare(int64_t plane, int query_tile, int key_tile) const {
    const int query = 32 * query_tile, key = 32 * key_tile;
    const int last =
        rows == 1 ? 0 : RowOf(query + 31 < query_length ? query + 31 : query_length - 1);
    const uint32_t present = BitRange(0, key_length - 1 - key);
    uint32_t any = 0, all = present;
    TFBS_ROLLED
    for (int row = RowOf(query); row <= last; ++row) {
      const int64_t index = plane * rows + row;
      const uint32_t word = Word(keep.as<const uint8_t>() + index * columns, key) & present;
      if (int64_t{row} * block_size >= query) words[index * key_tiles() + key_tile] = word;
      any |= word, all &= word;
    }
    coverages[(plane * query_tiles() + query_tile) * key_tiles() + key_tile] =
        Covers(any, all == present);
  }

  TFBS_INLINE int64_t Plane(int term, int64_t example, int head) const {
    return (term * examples + (examples > 1 ? example : 0)) * heads + (heads > 1 ? head : 0);
  }

  // Bit n says whether the query sees key first + n. `first` is a multiple of 32.
  TFBS_INLINE uint32_t Bits(int64_t plane, int query, int first) const {
    return words[(plane * rows + RowOf(query)) * key_tiles() + first / 32];
  }

  TFBS_INLINE uint32_t Classify(int64_t plane, Span queries, Span keys) const {
    const Span tiles = rows == 1 ? Span{0, 0} : Span{queries.first / 32, queries.last / 32};
    uint32_t any = kEmpty, all = kFull;
    TFBS_ROLLED
    for (int tile = tiles.first; tile <= tiles.last && (!any || all == kFull); ++tile) {
      const uint8_t* row = coverages + (plane * query_tiles() + tile) * key_tiles();
      TFBS_ROLLED
      for (int n = keys.first / 32; n <= keys.last / 32; ++n) any |= row[n], all &= row[n];
    }
    return Covers(any, all == kFull);
  }

 private:
  TFBS_INLINE int RowOf(int query) const { return rows == 1 ? 0 : query / block_size; }

  // Packs one row of `keep` into a bit for each of the 32 keys from `key` on.
  TFBS_INLINE uint32_t Word(const uint8_t* cells, int key) const {
    if (columns == 1) return cells[0] ? ~0u : 0;
    uint32_t word = 0;
#ifndef __CUDACC__
    if (block_size == 1 && key + 32 <= key_length) {
      for (int n = 0; n < 32; n += 8) {
        uint64_t bytes;
        __builtin_memcpy(&bytes, cells + key + n, 8);
        // The multiplication gathers the low bits of the eight booleans in the top byte.
        const uint64_t eight_bits = ((bytes & 0x0101010101010101) * 0x0102040810204080) >> 56;
        word |= eight_bits << n;
      }
      return word;
    }
#endif
    int column = key / block_size;
    TFBS_ROLLED
    for (int start = column * block_size - key; start < 32 && column < columns;
         start += block_size) {
      if (cells[column++]) word |= BitRange(start, start + block_size - 1);
    }
    return word;
  }
};

}  // namespace tfbs

#endif  // TFBS_CORE_DYNAMIC_MASK_H_
