// Which instruction levels this processor and operating system can run.
#pragma once

#include <string>

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace kgfast {

// Linux gives a process the tile registers only on request.
inline bool request_amx() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr unsigned kBfloat16AndTiles = 1u << 22 | 1u << 24;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
         (edx & kBfloat16AndTiles) == kBfloat16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

inline bool can_run(const std::string& level) {
#ifdef __x86_64__
  if (level == "avx2") return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (level == "avx512") {
    return can_run("avx2") && __builtin_cpu_supports("avx512f") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
  }
  if (level == "amx") {
    return can_run("avx512") && __builtin_cpu_supports("avx512bf16") && request_amx();
  }
#endif
  return level == "baseline";
}

}  // namespace kgfast
