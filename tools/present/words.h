#pragma once

#include <string>
#include <vector>

#include "replayer/trace/slice.h"

// What people are told, alike in a terminal and on a page. None of it is escaped yet.
namespace steptape {

struct CheckReport;
struct Diagnosis;
struct DiffReport;
struct Explanation;
struct JobState;
struct Link;
struct NotRecorded;
struct RankState;
struct Rule;
struct Verdict;
class Trace;

// Six significant digits.
std::string FormatNumber(double value);
// The same for one of a summary's, or "?" if the tool that took them left it out.
std::string FormatStatistic(const Summary& summary, double value);
std::string ElementText(const ElementReader::Element& element);
// Like "float32 [4, 8], 2 NaN, -1.5 to 3, mean 0.25".
std::string Brief(const Tensor& tensor);

// Like "step 3, in fc/mm-0 (call 1)", and then "aten::mm, forward phase, at train.py:9".
std::string DescribeWhere(const Place& place, bool with_rank);
std::string DescribeOp(const Place& place);
// That, and as a traceback has them, the line's code and the user's own line that led there.
std::vector<std::string> DescribeOpWithCode(const Place& place);
// What the tensor showed, in a few words.
std::string DescribeHit(const Rule& rule, const Verdict& verdict, const Summary& summary);

// Of its latest attempt.
RankState StateOf(Trace& trace);
// Like "finished", or "running in step 3, inside ..., and has not moved for 20 s".
std::string DescribeState(const RankState& rank);
// A sentence for each thing that is wrong with the job as a whole.
std::vector<std::string> JobVerdicts(const JobState& job);

// A line that names the folder's other jobs, or "". `path` is the trace's.
std::string DescribeEarlierJobs(const CheckReport& report, const std::string& path);

// The verdict, in a sentence or two. It follows the sentences of the ending.
std::string Headline(const CheckReport& report);
std::string Headline(const Diagnosis& found, const CheckReport& report, bool first);
std::string Headline(const Explanation& found);
std::string Headline(const DiffReport& report, bool of_ranks);
// The sentences that follow that.
std::vector<std::string> Details(const DiffReport& report);

// Like "step 3 on rank 1". `when` is as in a Finding.
std::string DescribeWhen(const Place& place, int64_t when, const CheckReport& report);
std::string Describe(const NotRecorded& missing, const CheckReport& report);
// Whether a link is worth showing unasked. Of a long run of ops that only passed it on, the ends say enough.
bool IsTelling(const std::vector<Link>& chain, size_t i);

}  // namespace steptape
