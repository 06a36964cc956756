#include "insight/insight.h"

namespace oversub::insight {

void start() {}

}  // namespace oversub::insight
