/* What ShmBridge and its models both need. */
module ShmBridgeBasics {
  use ShmBridgeCompat;
  require "shim.h";

  extern type shim_writer;

  /* A tuple's integers, for C. Chapel 2 warns of a direct cast between the two pointers. */
  proc intsOf(ref values): c_ptr(int) {
    return c_ptrTo(values): CVoidPtr: c_ptr(int);
  }

  proc sumOf(lengths): int {
    var sum = 0;
    for length in lengths do sum += length;
    return sum;
  }

  proc describe(cell): string {
    var text = "";
    for i in cell do text += (if text == "" then "(" else ", ") + i: string;
    return text + ")";
  }
}
