#include "narrows/info.h"

#include "core/portable.h"
#include "cpu/dispatch.h"
#include "runtime/device_call.h"

namespace narrows {

std::string_view version() { return NARROWS_VERSION; }

bool built_with_cuda() { return kBuiltWithCuda; }

std::string_view gpu_family(int index) {
  const Context context;
  return cuda::family_name(DeviceCall(context, {DeviceType::kCuda, index}).gpu().family);
}

std::string_view cpu_instruction_set() { return cpu::isa_name(cpu::current_isa()); }

}  // namespace narrows
