// Every CUDA source but device.cu, whose three functions are replaced here.
#include "cuda/bases.cu"
#include "cuda/elementwise.cu"
#include "cuda/filtered_rank.cu"
#include "cuda/grouped_matmul.cu"
#include "cuda/manhattan.cu"
#include "cuda/operands.cu"
#include "cuda/propagate.cu"
#include "cuda/random_walk.cu"
#include "cuda/rwr_sweep.cu"
#include "cuda/skipgram.cu"
#include "cuda/softmax_loss.cu"
#include "cuda/sum_neighbours.cu"
#include "cuda/top_k.cu"

namespace kgfast {

Index fault_words[3];

std::string why_no_device() { return ""; }
std::uintptr_t fault_address(int) { return reinterpret_cast<std::uintptr_t>(fault_words); }

std::tuple<Index, Index, Index> take_faults(Launch) {
  const std::tuple words{fault_words[0], fault_words[1], fault_words[2]};
  fault_words[0] = 0;
  return words;
}

}  // namespace kgfast
