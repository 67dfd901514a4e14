// The plain kernel of MatchPriors. Its steps are launches, so that a GPU never waits for the host.
#pragma once

#include <bit>
#include <cfloat>

#include "engines/plain/backend.h"
#include "ops/boxes.h"
#include "ops/functors.h"

namespace doppio::plain {

// The operands and the scratch memory, with each step for one index. A group is the candidates that
// meet the same boxes: an image's, or one class's of an image if each class predicts its own.
struct Matcher {
  static constexpr int kChunk = 64;  // Candidates of which a box remembers its best.
  static constexpr int kFree = -1, kIgnored = -2;
  struct Best {
    float overlap = 1e-6F;  // Which counts as none.
    int index = kFree;
  };

  Matcher(const MatchPriors& op, void* scratch)
      : rule(op.rule),
        images(static_cast<int>(op.scores->shape[0])),
        priors(static_cast<int>(op.scores->shape[1])),
        rows(static_cast<int>(op.boxes->shape[0])),
        places(rule.share_location ? 1 : rule.classes),
        sets(rule.use_prior_for_matching ? 1 : places),
        chunks(CeilDiv(priors, kChunk)),
        index_bits(std::bit_width(static_cast<unsigned>(priors))) {
    const auto take = [&]<class T>(T*& part, int64_t count) {
      part = reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(scratch) + bytes);  // NOLINT
      bytes += RoundUp(count * sizeof(T), 16);
    };
    for (int** part : {&group_of, &class_of, &order}) take(*part, rows);
    take(starts, int64_t{images} * sets + 1);
    take(chunk_bests, int64_t{rows} * chunks);
    take(row_bests, rows);
    take(nearest, int64_t{images} * sets * priors);
    take(match, int64_t{images} * sets * priors);
    take(losses, int64_t{images} * priors);
    take(least_keys, images);
  }

  DOPPIO_INLINE Rectangle Prior(int p) const { return Rectangle::At(prior_data + int64_t{4} * p); }
  DOPPIO_INLINE Rectangle BoxOf(int row) const {
    return Rectangle::At(boxes + int64_t{8} * row + 3);
  }
  DOPPIO_INLINE int64_t OffsetsAt(int image, int p, int place) const {
    return ((int64_t{image} * priors + p) * places + place) * 4;
  }
  DOPPIO_INLINE Rectangle Predicted(int image, int p, int place) const {
    const Rectangle d = Rectangle::At(offsets + OffsetsAt(image, p, place));
    const Rectangle v = rule.variance_in_target ? Rectangle{1, 1, 1, 1} : Prior(priors + p);
    return rule.code.Decode(Prior(p), d, v);
  }
  DOPPIO_INLINE Rectangle Candidate(int group, int p) const {
    return rule.use_prior_for_matching ? Prior(p) : Predicted(group / sets, p, group % sets);
  }

  DOPPIO_INLINE void ReadRow(int row) const {
    const float* values = boxes + int64_t{8} * row;
    const int image = IndexRule{rule.label.layer, true, -1}.Read(values[0], images, *clock);
    int label = -1;
    if (image >= 0 && (rule.use_difficult_gt || values[7] == 0))
      label = rule.label.Read(values[1], rule.agnostic ? 1 << 24 : rule.classes, *clock);
    class_of[row] = rule.agnostic ? rule.background + 1 : label;
    group_of[row] = label < 0 ? -1 : image * sets + (sets > 1 ? class_of[row] : 0);
    row_bests[row] = {};
  }

  // `order` lists the rows by group. The group after the last only marks the end.
  DOPPIO_INLINE void ListRows(int group) const {
    int next = 0;
    for (int row = 0; row < rows; ++row)
      next += group_of[row] >= 0 && group_of[row] < group ? 1 : 0;
    starts[group] = next;
    for (int row = 0; row < rows; ++row) {
      if (group_of[row] == group) order[next++] = row;
    }
  }

  DOPPIO_INLINE void FindNearestBox(int i) const {
    const int group = i / priors;
    const Rectangle candidate = Candidate(group, i % priors);
    const bool crosses =
        Min(Min(candidate.x1, candidate.y1), Min(candidate.x2, candidate.y2)) < 0 ||
        Max(Max(candidate.x1, candidate.y1), Max(candidate.x2, candidate.y2)) > 1;
    match[i] = rule.ignore_cross_boundary && crosses ? kIgnored : kFree;
    Best best;
    for (int k = starts[group]; k < starts[group + 1]; ++k) {
      const float overlap = candidate.Overlap(BoxOf(order[k]));
      if (overlap > best.overlap) best = {overlap, order[k]};
    }
    nearest[i] = best;
  }

  DOPPIO_INLINE void FindInChunk(int row, int chunk) const {
    const int group = group_of[row];
    if (group < 0) return;
    Best best;
    for (int p = chunk * kChunk; p < Min((chunk + 1) * kChunk, priors); ++p) {
      const float overlap = Candidate(group, p).Overlap(BoxOf(row));
      if (overlap > best.overlap && match[group * priors + p] == kFree) best = {overlap, p};
    }
    chunk_bests[int64_t{row} * chunks + chunk] = best;
  }

  // A chunk is searched again only if its best candidate has been taken and would have won.
  DOPPIO_INLINE void FindFreeCandidate(int row) const {
    for (bool again = group_of[row] >= 0; again;) {
      Best best;
      for (int chunk = 0; chunk < chunks; ++chunk) {
        const Best next = chunk_bests[int64_t{row} * chunks + chunk];
        if (next.overlap > best.overlap) best = next;
      }
      row_bests[row] = best;
      again = best.index >= 0 && match[group_of[row] * priors + best.index] != kFree;
      if (again) FindInChunk(row, best.index / kChunk);
    }
  }

  // The pair of largest overlap goes first. A tie goes to the first candidate, then the first box.
  DOPPIO_INLINE void PairGreedily(int group) const {
    for (int turn = starts[group]; turn < starts[group + 1]; ++turn) {
      Best best;
      int winner = -1;
      for (int k = starts[group]; k < starts[group + 1]; ++k) {
        const Best& next = row_bests[order[k]];
        if (next.index >= 0 && match[group * priors + next.index] != kFree)
          FindFreeCandidate(order[k]);
        if (next.overlap < best.overlap ||
            (next.overlap == best.overlap && next.index >= best.index))
          continue;
        best = next;
        winner = order[k];
      }
      if (winner < 0) return;
      match[group * priors + best.index] = winner;
      row_bests[winner] = {};
    }
  }

  // Stores the errors of a match, and returns their loss.
  DOPPIO_INLINE float StoreErrors(int group, int p, int row) const {
    const int64_t at = OffsetsAt(group / sets, p, places > 1 ? class_of[row] : 0);
    const Rectangle t = rule.code.Encode(Prior(p), BoxOf(row)), c = Candidate(group, p);
    const float targets[]{t.x1, t.y1, t.x2, t.y2}, sides[]{c.x1, c.y1, c.x2, c.y2};
    float loss = 0;
    for (int k = 0; k < 4; ++k) {
      const float variance = prior_data[int64_t{4} * (priors + p) + k];
      float e = rule.variance_in_target ? (offsets[at + k] - targets[k]) / variance
                                        : offsets[at + k] - targets[k] / variance;
      if (rule.bp_inside && (sides[k] < 0 || sides[k] > 1)) e = 0;
      errors[at + k] = e;
      loss += rule.smooth && fabsf(e) >= 1 ? fabsf(e) - 0.5F : e * e / 2;
    }
    return loss;
  }

  DOPPIO_INLINE float ClassLoss(int i, int label) const {
    const float* x = scores + int64_t{i} * rule.classes;
    float largest = -INFINITY, sum = 0;
    for (int c = 0; c < rule.classes; ++c) largest = Max(largest, x[c]);
    for (int c = 0; c < rule.classes; ++c)
      sum +=
          rule.logistic ? fn::CrossEntropy{}.Value(x[c], c == label ? 1 : 0) : Exp(x[c] - largest);
    return rule.logistic ? sum : -Log(Max(Exp(x[label] - largest) / sum, FLT_MIN));
  }

  // The bits of a loss are in its order. They are stored plus 1, and 0 is no candidate for mining.
  DOPPIO_INLINE void Judge(int i) const {
    const int image = i / priors, p = i % priors;
    for (int k = 0; k < 4 * places; ++k) errors[OffsetsAt(image, p, 0) + k] = 0;
    int label = rule.background;
    float loss = 0;
    for (int group = image * sets; group < (image + 1) * sets; ++group) {
      int& row = match[group * priors + p];
      const Best best = nearest[group * priors + p];
      if (row == kFree && rule.per_prediction && best.overlap >= rule.overlap_threshold)
        row = best.index;
      if (row < 0) continue;
      label = class_of[row];
      loss = StoreErrors(group, p, row);
    }
    labels[i] = static_cast<float>(label);
    if (rule.mining == MatchRule::kNone) return;
    const float overlap = nearest[i].index < 0 ? 0 : nearest[i].overlap;
    const bool competes =
        starts[image] < starts[image + 1] && (rule.mining == MatchRule::kHardExample ||
                                              (match[i] == kFree && overlap < rule.neg_overlap));
    losses[i] = competes ? BitCast<uint32_t>(fabsf(loss + ClassLoss(i, label))) + 1 : 0;
  }

  // No two priors of an image have the same, and the first of equal losses has the larger.
  DOPPIO_INLINE uint64_t Key(int image, int p) const {
    const uint64_t loss = losses[image * priors + p];
    return loss == 0 ? 0 : loss << index_bits | (priors - p);
  }
  DOPPIO_INLINE bool IsMined(int image, int p) const {
    return Key(image, p) >= Max<uint64_t>(least_keys[image], 1);
  }
  DOPPIO_INLINE float Wanted(int image) const {
    return rule.mining == MatchRule::kHardExample ? static_cast<float>(rule.sample_size)
                                                  : floorf(matches[image] * rule.neg_pos_ratio);
  }

  // Takes the worst priors one by one. Those that overlap one too much stop being candidates.
  DOPPIO_INLINE void Suppress(int image) const {
    uint64_t last_key = UINT64_MAX;
    Rectangle last{0, 0, 0, 0};
    for (int taken = 0; static_cast<float>(taken) < Wanted(image); ++taken) {
      int best = -1;
      for (int p = 0; p < priors; ++p) {
        if (!IsMined(image, p) || Key(image, p) >= last_key) continue;
        const Rectangle box = rule.use_prior_for_nms ? Prior(p) : Predicted(image, p, 0);
        if (box.Area() < 1e-5F || box.Overlap(last) > rule.nms_threshold) {
          losses[image * priors + p] = 0;
        } else if (best < 0 || Key(image, p) > Key(image, best)) {
          best = p;
        }
      }
      if (best < 0) break;
      last_key = Key(image, best);
      last = rule.use_prior_for_nms ? Prior(best) : Predicted(image, best, 0);
    }
    least_keys[image] = last_key;
  }

  DOPPIO_INLINE void DropUnlessMined(int i) const {
    const bool stays = match[i] >= 0 && rule.mining == MatchRule::kMaxNegative;
    if (stays || (match[i] != kIgnored && IsMined(i / priors, i % priors))) return;
    match[i] = kFree;
    labels[i] = -1;
    for (int k = 0; k < 4; ++k) errors[int64_t{4} * i + k] = 0;
  }

  MatchRule rule;
  int images, priors, rows, places, sets, chunks, index_bits;
  size_t bytes = 0;  // Of the scratch memory.
  const float *offsets{}, *scores{}, *prior_data{}, *boxes{};
  Clock* clock{};
  float *labels{}, *errors{}, *matches{};
  int *group_of{}, *class_of{}, *order{}, *starts{};
  int* match{};  // For each candidate of each group: a row, kFree or kIgnored.
  Best *chunk_bests{}, *row_bests{}, *nearest{};
  uint32_t* losses{};
  uint64_t* least_keys{};  // Of the priors that each image mines.
};

inline size_t ScratchBytes(const MatchPriors& op) { return Matcher(op, nullptr).bytes; }

template <class Backend>
void Run(const Backend& backend, const KernelContext& context, const MatchPriors& op) {
  Matcher m(op, context.scratch);
  m.offsets = DataOf(op.offsets);
  m.scores = DataOf(op.scores);
  m.prior_data = DataOf(op.priors);
  m.boxes = DataOf(op.boxes);
  m.clock = DataOf<Clock>(op.clock);
  m.labels = DataOf(op.labels);
  m.errors = DataOf(op.errors);
  m.matches = DataOf(op.matches);
  const int groups = m.images * m.sets, each = m.sets * m.priors;
  const auto read_row = DOPPIO_LAMBDA(int row) { m.ReadRow(row); };
  const auto list_rows = DOPPIO_LAMBDA(int group) { m.ListRows(group); };
  const auto find_box = DOPPIO_LAMBDA(int i) { m.FindNearestBox(i); };
  const auto find_in_chunk = DOPPIO_LAMBDA(int i) { m.FindInChunk(i / m.chunks, i % m.chunks); };
  const auto find_candidate = DOPPIO_LAMBDA(int row) { m.FindFreeCandidate(row); };
  const auto pair = DOPPIO_LAMBDA(int group) { m.PairGreedily(group); };
  const auto judge = DOPPIO_LAMBDA(int i) { m.Judge(i); };
  const auto is_match = DOPPIO_LAMBDA(int image, int j) {
    return Sums{m.match[image * each + j] >= 0 ? 1.0 : 0.0};
  };
  const auto store_count = DOPPIO_LAMBDA(int image, Sums total) {
    m.matches[image] = static_cast<float>(total.first);
    m.least_keys[image] = 0;
  };
  backend.ForEach(context, m.rows, read_row);
  backend.ForEach(context, groups + 1, list_rows);
  backend.ForEach(context, groups * m.priors, find_box);
  backend.ForEach(context, m.rows * m.chunks, find_in_chunk);
  backend.ForEach(context, m.rows, find_candidate);
  backend.ForEach(context, groups, pair);
  backend.ForEach(context, m.images * m.priors, judge);
  backend.Sum(context, m.images, each, is_match, store_count);
  if (m.rule.mining == MatchRule::kNone) return;

  // Bit by bit, the largest key that enough priors reach.
  const bool suppresses = m.rule.nms_threshold > 0;
  for (uint64_t bit = uint64_t{1} << (31 + m.index_bits); bit > 0; bit /= 2) {
    const auto reaches = DOPPIO_LAMBDA(int image, int p) {
      return Sums{m.Key(image, p) >= (m.least_keys[image] | bit) ? 1.0 : 0.0};
    };
    const auto raise = DOPPIO_LAMBDA(int image, Sums total) {
      if (total.first >= (suppresses ? static_cast<float>(m.rule.top_k) : m.Wanted(image)))
        m.least_keys[image] |= bit;
    };
    backend.Sum(context, m.images, m.priors, reaches, raise);
  }
  const auto suppress = DOPPIO_LAMBDA(int image) { m.Suppress(image); };
  const auto drop = DOPPIO_LAMBDA(int i) { m.DropUnlessMined(i); };
  backend.ForEach(context, suppresses ? m.images : 0, suppress);
  backend.ForEach(context, m.images * m.priors, drop);
  backend.Sum(context, m.images, each, is_match, store_count);
}

}  // namespace doppio::plain
