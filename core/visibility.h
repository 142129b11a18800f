// Which keys a query sees, given the mask, the padding and the segments. Both back ends use this.
#ifndef TFBS_CORE_VISIBILITY_H_
#define TFBS_CORE_VISIBILITY_H_

#include "core/attention_args.h"
#include "core/mask.h"

namespace tfbs {

// What 32 adjacent keys of one example have in common.
struct KeySummary {
  int64_t least_id, greatest_id;
  uint32_t unpadded;
  int32_t padding;  // in an example's first summary, if counts_padding: the hidden keys at its end
};

// A back end fills [batch, SummariesPerExample] with Summarize before it makes a Visibility.
TFBS_INLINE int64_t SummariesPerExample(const AttentionInputs& in) {
  return in.key_mask || in.segment_ids ? CeilDiv(in.key_length, 32) : 0;
}

TFBS_INLINE KeySummary Summarize(const AttentionInputs& in, int64_t index) {
  const int64_t groups = SummariesPerExample(in), first = index % groups * 32;
  const int64_t base = index / groups * in.key_length + first;
  KeySummary summary{0, 0, 0, 0};
  TFBS_ROLLED
  for (int n = 0; n < 32 && first + n < in.key_length; ++n) {
    if (!in.key_mask || in.key_mask.as<const uint8_t>()[base + n]) summary.unpadded |= 1u << n;
    const int64_t id = in.segment_ids ? in.segment_ids.as<const int64_t>()[base + n] : 0;
    if (n == 0 || id < summary.least_id) summary.least_id = id;
    if (n == 0 || id > summary.greatest_id) summary.greatest_id = id;
  }
  if (!in.counts_padding || first > 0) return summary;
  const uint8_t* const seen = in.key_mask.as<const uint8_t>() + base;
  TFBS_ROLLED
  for (int n = in.key_length - 1; n >= 0 && !seen[n]; --n) ++summary.padding;
  return summary;
}

// Clamped far outside any sequence, so that positions fit in int32.
TFBS_INLINE int QueryOffset(const AttentionInputs& in, int64_t example) {
  const int64_t* offsets = in.query_offset.as<const int64_t>();
  const int64_t offset = in.query_offset ? offsets[in.offset_by_example ? example : 0] : 0;
  constexpr int kLimit = 1 << 30;
  return offset < -kLimit ? -kLimit : offset > kLimit ? kLimit : offset;
}

// Answers for one example. Queries are given by their index, and `offset` turns that into the
// position that the mask goes by.
struct Visibility {
  const AttentionInputs& in;
  const MaskProgram& mask;
  const KeySummary* all_summaries;
  int64_t example;
  int offset;

  // These two answer for the mask's dynamic terms. Lambdas would not always be inlined.
  struct TermCoverage {
    const Visibility& of;
    int head;
    Span queries, keys;

    TFBS_INLINE uint32_t operator()(int term) const {
      return of.in.dynamic.Classify(of.in.dynamic.Plane(term, of.example, head), queries, keys);
    }
  };
  struct TermBits {
    const Visibility& of;
    int head, query, first;

    TFBS_INLINE uint32_t operator()(int term) const {
      return of.in.dynamic.Bits(of.in.dynamic.Plane(term, of.example, head), query, first);
    }
  };

  // The keys that these queries may see, or with `of_keys` the reverse; empty if last < first.
  TFBS_INLINE Span Reach(Span span, bool of_keys) const {
    const int64_t first =
        span.first + (of_keys ? -int64_t{mask.high} - offset : int64_t{mask.low} + offset);
    const int64_t last =
        span.last + (of_keys ? -int64_t{mask.low} - offset : int64_t{mask.high} + offset);
    const int length = of_keys ? in.query_length : in.key_length;
    if (first >= length || last < 0) return {0, -1};
    return {first < 0 ? 0 : static_cast<int>(first),
            last < length ? static_cast<int>(last) : length - 1};
  }

  // Both spans must lie within the lengths, and the keys must start at a multiple of 32.
  TFBS_INLINE Coverage Classify(int head, Span queries, Span keys) const {
    const Span at{queries.first + offset, queries.last + offset};
    const Coverage coverage = mask.Classify(head, at, keys, in.key_length, padding(),
                                            TermCoverage{*this, head, queries, keys});
    if (coverage == kEmpty || !(in.key_mask || in.segment_ids)) return coverage;
    // `own` gets the range of the queries' segment ids, to compare with that of each 32 keys.
    KeySummary own{0, 0, 0, 0};
    bool any = false, all = true;
    if (in.segment_ids) {
      if (at.last < 0 || at.first >= in.key_length) return kEmpty;
      all = at.first >= 0 && at.last < in.key_length;
      const int first = at.first < 0 ? 0 : at.first / 32;
      own = summaries()[first];
      TFBS_ROLLED
      for (int n = first + 1; 32 * n <= at.last && 32 * n < in.key_length; ++n) {
        if (summaries()[n].least_id < own.least_id) own.least_id = summaries()[n].least_id;
        if (summaries()[n].greatest_id > own.greatest_id)
          own.greatest_id = summaries()[n].greatest_id;
      }
    }
    TFBS_ROLLED
    for (int n = keys.first / 32; n <= keys.last / 32; ++n) {
      const KeySummary& theirs = summaries()[n];
      const uint32_t asked = BitRange(0, keys.last - 32 * n), kept = theirs.unpadded & asked;
      any |= kept && theirs.least_id <= own.greatest_id && own.least_id <= theirs.greatest_id;
      all &=
          kept == asked && theirs.least_id == own.greatest_id && own.least_id == theirs.greatest_id;
    }
    return static_cast<Coverage>(coverage & Covers(any, all));
  }

  // Bit n says whether the query sees key first + n. `first` is a multiple of 32. Either may lie
  // past its length.
  TFBS_INLINE uint32_t Bits(int head, int query, int first) const {
    if (query >= in.query_length || first >= in.key_length) return 0;
    const int at = query + offset;
    uint32_t bits =
        mask.Bits(head, at, first, in.key_length, padding(), TermBits{*this, head, query, first});
    if (bits == 0 || !(in.key_mask || in.segment_ids)) return bits;
    const KeySummary& keys = summaries()[first / 32];
    bits &= keys.unpadded;
    if (!in.segment_ids) return bits;
    if (at < 0 || at >= in.key_length) return 0;
    const int64_t* ids = in.segment_ids.as<const int64_t>() + example * in.key_length;
    const int64_t id = ids[at];
    if (id < keys.least_id || id > keys.greatest_id) return 0;
    TFBS_ROLLED
    for (int n = 0; keys.least_id != keys.greatest_id && n < 32 && bits >> n; ++n) {
      if (ids[first + n] != id) bits &= ~(1u << n);
    }
    return bits;
  }

  TFBS_INLINE int padding() const { return in.counts_padding ? summaries()->padding : 0; }

  TFBS_INLINE const KeySummary* summaries() const {
    return all_summaries + example * ((in.key_length + 31) / 32);
  }
};

}  // namespace tfbs

#endif  // TFBS_CORE_VISIBILITY_H_
