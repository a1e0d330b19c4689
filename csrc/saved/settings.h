// The global settings that can change an op's bits. A replay must run under those of
// the forward.
#pragma once

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <c10/core/DefaultDtype.h>

#include "../denormals.h"

namespace safe_ops::saved {

struct Settings {
  caffe2::TypeMeta dtype = c10::get_default_dtype();
  bool mkldnn = at::globalContext().userEnabledMkldnn();
  int threads = at::get_num_threads();
  bool flushes_denormals = is_flushing_denormals();

  bool operator==(const Settings&) const = default;

  void apply() const {
    const Settings now;
    if (dtype != now.dtype) c10::set_default_dtype(dtype);
    if (mkldnn != now.mkldnn) at::globalContext().setUserEnabledMkldnn(mkldnn);
    if (threads != now.threads) at::set_num_threads(threads);
    if (flushes_denormals != now.flushes_denormals)
      at::globalContext().setFlushDenormal(flushes_denormals);
  }
};

// Puts the settings back when it goes.
class UnderSettings {
 public:
  explicit UnderSettings(const Settings& wanted) : differs_(!(wanted == before_)) {
    if (differs_) wanted.apply();
  }
  ~UnderSettings() {
    if (differs_) before_.apply();
  }

 private:
  const Settings before_;
  const bool differs_;
};

}  // namespace safe_ops::saved
