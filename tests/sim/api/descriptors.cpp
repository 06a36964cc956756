// Tensor maps and textures.
#include "api/call.h"
#include "model/opaque.h"

namespace sim {

SIM_CALL(cuTensorMapEncodeTiled, kContext, tensorMap, tensorDataType, tensorRank, globalAddress,
         globalDim, globalStrides, boxDim, elementStrides, interleave, swizzle, l2Promotion,
         oobFill) {
  require(tensorRank >= 1 && tensorRank <= 5 && globalDim && boxDim && elementStrides);
  require(globalAddress && uintptr_t(globalAddress) % 16 == 0 && uintptr_t(tensorMap) % 64 == 0);
  if (tensorDataType != CU_TENSOR_MAP_DATA_TYPE_UINT32) not_modelled("tensor maps of this type");
  TensorMap map{.size = globalDim[0] * sizeof(uint32_t)};
  for (unsigned i = 1; i < tensorRank; ++i) map.size += (globalDim[i] - 1) * globalStrides[i - 1];
  map.set_address(globalAddress);
  map.store(out(tensorMap));
}

SIM_CALL(cuTensorMapReplaceAddress, kContext, tensorMap, globalAddress) {
  require(globalAddress && uintptr_t(globalAddress) % 16 == 0);
  TensorMap map = TensorMap::from(out(tensorMap));
  map.set_address(globalAddress);
  map.store(*tensorMap);
}

SIM_CALL(cuTexObjectCreate, kContext, pTexObject, pResDesc, pTexDesc, pResViewDesc) {
  require(pResDesc && pTexDesc);
  if (pResDesc->resType != CU_RESOURCE_TYPE_LINEAR) not_modelled("textures that are not linear");
  auto& linear = pResDesc->res.linear;
  require(address_space().find(linear.devPtr) != nullptr);
  out(pTexObject) = ++textures().last_handle;
  textures()[*pTexObject] = {linear.devPtr, linear.sizeInBytes};
}

SIM_CALL(cuTexObjectDestroy, kContext, texObject) { require(textures().erase(texObject)); }

}  // namespace sim
