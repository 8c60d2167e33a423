#pragma once

#include "cuda_fp16.h"

using __nv_bfloat16 = standin::Narrow<fusedet::BFloat16>;
