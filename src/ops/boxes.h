// SSD's offsets from its priors, and the op that says what each prior is to learn.
#pragma once

#include <cmath>

#include "core/rectangle.h"
#include "ops/clock.h"
#include "ops/graph.h"

namespace doppio {

// How four offsets move a prior. As PriorBoxParameter's CodeType.
struct BoxCode {
  enum Kind : uint8_t { kCorner = 1, kCenterSize, kCornerSize } kind = kCorner;

  DOPPIO_INLINE Rectangle Decode(const Rectangle& prior, const Rectangle& offsets,
                                 const Rectangle& variances) const {
    const Rectangle d{offsets.x1 * variances.x1, offsets.y1 * variances.y1,
                      offsets.x2 * variances.x2, offsets.y2 * variances.y2};
    const float w = kind == kCorner ? 1 : prior.width(), h = kind == kCorner ? 1 : prior.height();
    if (kind != kCenterSize)
      return {prior.x1 + d.x1 * w, prior.y1 + d.y1 * h, prior.x2 + d.x2 * w, prior.y2 + d.y2 * h};
    const float x = (prior.x1 + prior.x2) / 2 + d.x1 * w, half_w = expf(d.x2) * w / 2;
    const float y = (prior.y1 + prior.y2) / 2 + d.y1 * h, half_h = expf(d.y2) * h / 2;
    return {x - half_w, y - half_h, x + half_w, y + half_h};
  }

  // For variances of 1.
  DOPPIO_INLINE Rectangle Encode(const Rectangle& prior, const Rectangle& box) const {
    const float w = kind == kCorner ? 1 : prior.width(), h = kind == kCorner ? 1 : prior.height();
    const Rectangle d{(box.x1 - prior.x1) / w, (box.y1 - prior.y1) / h, (box.x2 - prior.x2) / w,
                      (box.y2 - prior.y2) / h};
    if (kind != kCenterSize) return d;
    return {(d.x1 + d.x2) / 2, (d.y1 + d.y2) / 2, logf(box.width() / w), logf(box.height() / h)};
  }
};

// The settings of MultiBoxLossParameter that have these or like names.
struct MatchRule {
  IndexRule label;
  BoxCode code;
  int classes = 0, background = 0, sample_size = 0, top_k = 0;
  float overlap_threshold = 0, neg_overlap = 0, neg_pos_ratio = 0, nms_threshold = 0;
  enum Mining : uint8_t { kNone, kMaxNegative, kHardExample } mining = kNone;
  bool share_location = true, per_prediction = true, use_prior_for_matching = true;
  bool use_difficult_gt = true, variance_in_target = false, agnostic = false;
  bool ignore_cross_boundary = false, bp_inside = false, use_prior_for_nms = false;
  bool smooth = true, logistic = false;
};

// Matches priors [2, P, 4] to boxes [B, 8], and mines negatives by scores [N, P, C]. It has no
// gradient. `labels` [N, P] are each prior's class, or -1 if it is left out. `errors` are the
// offsets less their targets, and 0 without a match. `matches` [N] counts those of each image.
struct MatchPriors {
  static constexpr const char* kKind = "MatchPriors";
  MatchRule rule;
  Value offsets = nullptr, scores = nullptr, priors = nullptr, boxes = nullptr, clock = nullptr;
  Value labels = nullptr, errors = nullptr, matches = nullptr;

  void Declare(Operands& operands) {
    for (Value* input : {&offsets, &scores}) operands.Read(*input, Role::kPlain);
    for (Value* input : {&priors, &boxes}) operands.Read(*input, Role::kIndex);
    operands.Read(clock, Role::kOwn);
    for (Value* output : {&labels, &errors, &matches}) operands.Write(*output, Role::kPlain);
  }
};

}  // namespace doppio
