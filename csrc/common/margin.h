// TransE's margin loss and its gradients in one pass. Included like layers.h.
#pragma once

#include <cmath>

#include "common/kernels.h"

namespace kgfast {

// An embedding with its scale factor, and the destination of its gradient.
struct Embedding {
  const float* values;
  float scale;
  float* gradients;

  KG_DEVICE float operator[](Index i) const { return scale * values[i]; }
};

// One triple's anchor and relation, in the entity space or the text space.
template <int kNorm>
struct Translation {
  Embedding anchor, relation;
  Index width;

  KG_DEVICE float difference(Embedding candidate, Index i) const {
    return anchor[i] + relation[i] - candidate[i];
  }

  KG_DEVICE float distance(ThreadGroup group, Embedding candidate) const {
    const auto term = [=, *this](Index i) {
      return kNorm == 1 ? fabsf(difference(candidate, i))
                        : difference(candidate, i) * difference(candidate, i);
    };
    const float sum = group.sum<float>(width, term);
    return kNorm == 1 ? sum : sqrtf(sum);
  }

  // Adds the gradient of `weight` times the distance.
  KG_DEVICE void add_gradient(ThreadGroup group, Embedding candidate, float distance,
                              float weight) const {
    const float scale_per_difference = distance > 0 ? weight / distance : 0;
    group.for_each(width, [=, *this](Index i) {
      const float g = difference(candidate, i), sign = g > 0 ? weight : g < 0 ? -weight : 0;
      const float gradient_value = kNorm == 1 ? sign : scale_per_difference * g;
      candidate.gradients[i] = -gradient_value;
      anchor.gradients[i] += gradient_value;
      relation.gradients[i] += relation.scale * gradient_value;
    });
  }
};

KG_DEVICE inline void clear(ThreadGroup group, float* row, Index width) {
  group.for_each(width, [=](Index i) { row[i] = 0; });
}

KG_DEVICE inline float get_inverse_norm(ThreadGroup group, const float* values, Index width) {
  const float squares = group.sum<float>(width, [=](Index i) { return values[i] * values[i]; });
  return 1 / max(sqrtf(squares), 1e-12f);
}

// Converts the gradient of a normalized vector to that of the vector before normalization.
KG_DEVICE inline void backpropagate_normalization(ThreadGroup group, Embedding embedding,
                                                  Index width) {
  const float projection =
      group.sum<float>(width, [=](Index i) { return embedding.gradients[i] * embedding[i]; });
  group.for_each(width, [=](Index i) {
    embedding.gradients[i] = embedding.scale * (embedding.gradients[i] - projection * embedding[i]);
  });
}

template <int kNorm>
KG_DEVICE float compute_triple_loss(ThreadGroup group, Index triple, MarginBatch triples,
                                    MarginOptions options, MarginGradients gradients_out) {
  const Index width = triples.entities.columns, slots = triples.ids.columns, first = triple * slots;
  const Input text = triples.text;
  const auto get_entity = [&](Index slot) {
    const float* values = triples.entities[triples.ids[triple][slot]];
    return Embedding{values, options.unit_length ? get_inverse_norm(group, values, width) : 1,
                     gradients_out.rows[first + slot]};
  };
  const auto text_embedding = [&](Index slot) {
    return text ? Embedding{text[first + slot], 1, gradients_out.text[first + slot]} : Embedding{};
  };
  const Embedding relation{triples.relations[triples.relation_ids[triple]],
                           triples.backward[triple] ? -1.f : 1.f, gradients_out.relations[triple]};
  const Translation<kNorm> structural{get_entity(0), relation, width},
      textual{text_embedding(0), relation, width};
  const float alpha = text ? options.alpha : 1;
  struct Candidate {
    Embedding vector, text_embedding;
    float distance, text_distance;
  };
  const auto score_candidate = [&](Index slot) {
    const Embedding candidate = get_entity(slot);
    return Candidate{candidate, text_embedding(slot), structural.distance(group, candidate),
                     text ? textual.distance(group, text_embedding(slot)) : 0};
  };
  const auto add_gradient = [&](Candidate candidate, float weight) {
    structural.add_gradient(group, candidate.vector, candidate.distance, alpha * weight);
    if (options.unit_length) backpropagate_normalization(group, candidate.vector, width);
    if (text)
      textual.add_gradient(group, candidate.text_embedding, candidate.text_distance,
                           (1 - alpha) * weight);
  };
  const auto mark_used = [&](Index slot) {
    if (group.is_leader()) gradients_out.ids[first + slot] = triples.ids[triple][slot];
  };
  const Candidate positive = score_candidate(1);
  float total = 0, positive_weight = 0;
  for (Index slot = 2; slot < slots; ++slot) {
    const Candidate negative = score_candidate(slot);
    const float violation = options.margin + alpha * (positive.distance - negative.distance) +
                            (1 - alpha) * (positive.text_distance - negative.text_distance);
    if (violation <= 0) continue;  // NaN stays NaN
    if (positive_weight == 0)
      clear(group, relation.gradients, width), clear(group, structural.anchor.gradients, width);
    mark_used(slot);
    total += options.scale * violation;
    positive_weight += options.scale;
    add_gradient(negative, -options.scale);
  }
  if (positive_weight == 0) return 0;
  add_gradient(positive, positive_weight);
  mark_used(0), mark_used(1);
  if (group.is_leader()) gradients_out.relation_ids[triple] = triples.relation_ids[triple];
  if (options.unit_length) backpropagate_normalization(group, structural.anchor, width);
  return total;
}

void margin_loss(Launch launch, MarginBatch triples, MarginOptions options, Vector<float> losses,
                 MarginGradients gradients_out) {
  const Faults faults = launch.faults;
  const Index width = triples.entities.columns, slots = triples.ids.columns;
  for_each_row(
      launch, losses.size, 4 * slots * width, [=] KG_DEVICE(ThreadGroup group, Index triple) {
        bool is_valid = faults.check_range(triples.relation_ids[triple], triples.relations.rows);
        if (group.is_leader()) gradients_out.relation_ids[triple] = kNoRow;
        for (Index index = triple * slots; index < (triple + 1) * slots; ++index) {
          prefetch_ahead(triples.entities, Ids{triples.ids.data, losses.size * slots}, index);
          is_valid = is_valid && faults.check_range(triples.ids.data[index], triples.entities.rows);
          if (group.is_leader()) gradients_out.ids[index] = kNoRow;
          if (gradients_out.text) clear(group, gradients_out.text[index], width);
        }
        const float loss =
            !is_valid ? 0
            : options.norm == 1
                ? compute_triple_loss<1>(group, triple, triples, options, gradients_out)
                : compute_triple_loss<2>(group, triple, triples, options, gradients_out);
        if (group.is_leader()) losses[triple] = loss;
      });
}

void margin_steps(Launch launch, MarginBatch triples, MarginOptions options, Vector<float> losses,
                  MarginGradients gradients_out, SparseTable entities, SparseTable relations,
                  Vector<const float> rates) {
  const Index size = gradients_out.relations.rows;
  for (Index step = 0; step < rates.size; ++step) {
    MarginBatch batch = triples;
    batch.ids = triples.ids.slice(step * size, size);
    batch.relation_ids = triples.relation_ids.slice(step * size, size);
    batch.backward = triples.backward.slice(step * size, size);
    margin_loss(launch, batch, options, losses.slice(step * size, size), gradients_out);
    row_step(launch, entities, gradients_out.rows, gradients_out.ids.view(), rates.slice(step, 1));
    row_step(launch, relations, gradients_out.relations, gradients_out.relation_ids.view(),
             rates.slice(step, 1));
  }
}

}  // namespace kgfast
