#include "train/loop/run_writer.h"

#include "settings/config_file.h"
#include "train/loop/retention.h"

namespace kiln {
namespace {

void keep_steps_before(int64_t end, const Path& log) {
  FileWriter writer(log, IfTaken::kReplace);
  for_each_logged_step(log, [&](const ParsedJson& json, std::string_view line) {
    if (json["step"] < end) writer.write(std::string(line) + "\n");
  });
  writer.commit();
}

}  // namespace

RunWriter::RunWriter(const RunPlan& plan) : plan_(plan) {
  const Path& run = plan.directory.path();
  const auto& resumed = plan.directory.resumed();
  const int64_t start = resumed ? resumed->snapshot.steps : 0;
  check_names_are_free(run, start, plan.schedule.steps);
  lock_ = plan.directory.locked();
  write_run_settings(plan.stored, run);
  write_config_file(plan.stored.flags, run / kConfigFileName);
  set_aside_checkpoints_after(run, start);
  keep_steps_before(start, run / kMetricsName);
  keep_steps_before(start, run / kSamplesName);
}

void RunWriter::save(const Snapshot& snapshot, const Json& line) const {
  const Path& run = plan_.directory.path();
  sync_to_disk(run / kMetricsName);  // A resumed run cannot write the earlier steps' lines again.
  Json notes = plan_.stored.to_json();
  notes["line"] = to_line(line);
  write_checkpoint({snapshot, to_line(notes), plan_.adapter_base()}, plan_.saved_tokenizer(),
                   checkpoint_path(run, snapshot.steps));
  remove_old_checkpoints(run, {plan_.settings.keep, plan_.settings.keep_every},
                         plan_.stored.early_stops);
}

}  // namespace kiln
