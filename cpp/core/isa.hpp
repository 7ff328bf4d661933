// Detection and selection of the instruction set.
#pragma once

#include <string>
#include <vector>

#include "simd/dispatch.hpp"

namespace steelyard {

// Returns the names in order of increasing vector width.
std::vector<std::string> list_supported_isas();
std::string get_active_isa_name();
void use_isa(const std::string& name);

}  // namespace steelyard
