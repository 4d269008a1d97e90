/* The names that differ between Chapel versions, as 2.x has them. */
module ShmBridgeCompat {
  public use CTypes;
  use BlockDist;

  type CText = c_ptrConst(c_char);
  type CVoidPtr = c_ptr(void);

  proc fromC(text: CText): string {
    return try! string.createCopyingBuffer(text, policy=decodePolicy.replace);
  }

  proc blockDomain(space: domain(?)) {
    return blockDist.createDomain(space);
  }
}
