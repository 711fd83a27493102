"""A FUSE file system with one directory in memory, and injectable faults. The layouts are those of linux/fuse.h."""

import ctypes
import errno
import os
import stat
import struct
import threading
import time

LOOKUP, FORGET, GETATTR, UNLINK, OPEN, READ, WRITE, STATFS, RELEASE, FSYNC = 1, 2, 3, 10, 14, 15, 16, 17, 18, 20
FLUSH, INIT, OPENDIR, READDIR, RELEASEDIR, CREATE, INTERRUPT, BATCH_FORGET = 25, 26, 27, 28, 29, 35, 36, 42
ROOT_INODE = 1
HANG = "hang"  # The server reads the request and never replies, so its process survives SIGKILL.
CORRUPT = "corrupt"
SLOW = "slow"  # The server replies after SLOW_REPLY_SECONDS.
SLOW_REPLY_SECONDS = 5
LIBC = ctypes.CDLL(None, use_errno=True)


class FuseServer:
    """Mounts at `path` as type fuse.sshfs, a network file system. `faults` maps an opcode to an errno or a mode."""

    def __init__(self, path, faults=None):
        self.path, self.faults = os.fsencode(path), faults or {}
        self.inodes, self.contents = {}, {ROOT_INODE: b""}
        self.inode_count = 0  # For STATFS, which reports none as free.
        self.descriptor = os.open("/dev/fuse", os.O_RDWR)
        options = f"fd={self.descriptor},rootmode=40000,user_id={os.getuid()},group_id={os.getgid()}"
        if LIBC.mount(b"server:/export", self.path, b"fuse.sshfs", ctypes.c_ulong(0), options.encode()) != 0:
            raise OSError(ctypes.get_errno(), "mounting a FUSE file system")
        self.thread = threading.Thread(target=self.serve_requests, daemon=True)
        self.thread.start()

    def close(self):
        force_and_detach = 3  # MNT_FORCE aborts the connection, which ends the blocked operations.
        LIBC.umount2(self.path, force_and_detach)
        self.thread.join()
        os.close(self.descriptor)

    def add_file(self, name):
        self.inodes[name] = len(self.contents) + 1
        self.contents[self.inodes[name]] = b""

    def pack_attributes(self, inode):
        mode = stat.S_IFDIR | 0o777 if inode == ROOT_INODE else stat.S_IFREG | 0o666
        return struct.pack("6Q10I", inode, len(self.contents[inode]), *[0] * 7, mode, 1, *[0] * 5)

    def pack_entry(self, name):
        return struct.pack("4Q2I", self.inodes[name], *[0] * 5) + self.pack_attributes(self.inodes[name])

    def make_reply(self, opcode, inode, body):
        """Returns the reply's payload, or an errno."""
        if opcode == INIT:
            return struct.pack("4I2HI", 7, 22, 0, 0, 0, 0, 65536)
        if opcode == GETATTR:
            return bytes(16) + self.pack_attributes(inode)
        if opcode == LOOKUP:
            return self.pack_entry(body[:-1]) if body[:-1] in self.inodes else errno.ENOENT
        if opcode == CREATE:
            self.add_file(body[16:-1])
            return self.pack_entry(body[16:-1]) + bytes(16)
        if opcode == UNLINK:
            del self.inodes[body[:-1]]
            return b""
        if opcode in (READ, WRITE, READDIR):
            offset, size = struct.unpack_from("QI", body, 8)
            if opcode == WRITE:
                self.contents[inode] = self.contents[inode][:offset] + body[40:]
                return struct.pack("2I", size, 0)
            if opcode == READ:
                data = self.contents[inode][offset : offset + size]
                return data[::-1] if self.faults.get(READ) == CORRUPT else data
            return b"".join(
                struct.pack("2Q2I", number, index + 1, len(name), 0) + name + bytes(-len(name) % 8)
                for index, (name, number) in list(enumerate(self.inodes.items()))[offset:]
            )
        # The sizes in STATFS are 0, as in many FUSE file systems.
        replies = {OPEN: bytes(16), OPENDIR: bytes(16), STATFS: struct.pack("24xQ48x", self.inode_count)}
        return b"" if opcode in (RELEASE, RELEASEDIR, FLUSH, FSYNC) else replies.get(opcode, errno.ENOSYS)

    def serve_requests(self):
        while True:
            try:
                request = os.read(self.descriptor, 1 << 20)
                opcode, unique, inode = struct.unpack_from("=IQQ", request, 4)
                fault = self.faults.get(opcode)
                if fault == HANG or opcode in (FORGET, BATCH_FORGET, INTERRUPT):
                    continue
                if fault == SLOW:
                    time.sleep(SLOW_REPLY_SECONDS)
                reply = fault if isinstance(fault, int) else self.make_reply(opcode, inode, request[40:])
                error, payload = (-reply, b"") if isinstance(reply, int) else (0, reply)
                os.write(self.descriptor, struct.pack("IiQ", 16 + len(payload), error, unique) + payload)
            except FileNotFoundError:
                continue  # The request was interrupted.
            except OSError:
                return
