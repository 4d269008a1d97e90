/* The names that differ between Chapel versions, as 1.25 has them. */
module ShmBridgeCompat {
  public use CPtr, SysCTypes;
  use BlockDist;

  type CText = c_string;
  type CVoidPtr = c_void_ptr;

  proc fromC(text: CText): string {
    return try! createStringWithNewBuffer(text, length=text.size, policy=decodePolicy.replace);
  }

  proc blockDomain(space: domain) {
    return space dmapped Block(boundingBox=space);
  }
}
