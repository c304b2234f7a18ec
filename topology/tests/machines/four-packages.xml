<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
  <object type="Machine" os_index="0" cpuset="0xff" complete_cpuset="0xff" nodeset="0xf" complete_nodeset="0xf" allowed_cpuset="0xff" allowed_nodeset="0xf">
    <object type="Package" os_index="0" cpuset="0x11" complete_cpuset="0x11" nodeset="0x1" complete_nodeset="0x1">
      <object type="NUMANode" os_index="0" cpuset="0x11" complete_cpuset="0x11" nodeset="0x1" complete_nodeset="0x1"/>
      <object type="PU" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1"/>
      <object type="PU" os_index="4" cpuset="0x10" complete_cpuset="0x10" nodeset="0x1" complete_nodeset="0x1"/>
      <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[10-10]">
        <object type="PCIDev" pci_busid="0000:10:00.0" pci_type="0207 [15b3:1021] [0000:0000] 00">
          <object type="OSDev" name="mlx5_0" osdev_type="3"/>
        </object>
        <object type="PCIDev" pci_busid="0000:10:01.0" pci_type="0207 [15b3:1021] [0000:0000] 00">
          <object type="OSDev" name="mlx5_1" osdev_type="3"/>
        </object>
      </object>
    </object>
    <object type="Package" os_index="1" cpuset="0x22" complete_cpuset="0x22" nodeset="0x2" complete_nodeset="0x2">
      <object type="NUMANode" os_index="1" cpuset="0x22" complete_cpuset="0x22" nodeset="0x2" complete_nodeset="0x2"/>
      <object type="PU" os_index="1" cpuset="0x2" complete_cpuset="0x2" nodeset="0x2" complete_nodeset="0x2"/>
      <object type="PU" os_index="5" cpuset="0x20" complete_cpuset="0x20" nodeset="0x2" complete_nodeset="0x2"/>
    </object>
    <object type="Package" os_index="2" cpuset="0x44" complete_cpuset="0x44" nodeset="0x4" complete_nodeset="0x4">
      <object type="NUMANode" os_index="2" cpuset="0x44" complete_cpuset="0x44" nodeset="0x4" complete_nodeset="0x4"/>
      <object type="PU" os_index="2" cpuset="0x4" complete_cpuset="0x4" nodeset="0x4" complete_nodeset="0x4"/>
      <object type="PU" os_index="6" cpuset="0x40" complete_cpuset="0x40" nodeset="0x4" complete_nodeset="0x4"/>
      <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[80-80]">
        <object type="PCIDev" pci_busid="0000:80:00.0" pci_type="0207 [15b3:1021] [0000:0000] 00">
          <object type="OSDev" name="mlx5_2" osdev_type="3"/>
        </object>
        <object type="PCIDev" pci_busid="0000:80:01.0" pci_type="0200 [8086:1521] [0000:0000] 00">
          <object type="OSDev" name="eth0" osdev_type="2"/>
        </object>
        <object type="PCIDev" pci_busid="0000:80:02.0" pci_type="0200 [15b3:101e] [0000:0000] 00"/>
      </object>
    </object>
    <object type="Package" os_index="5" cpuset="0x88" complete_cpuset="0x88" nodeset="0x8" complete_nodeset="0x8">
      <object type="NUMANode" os_index="3" cpuset="0x88" complete_cpuset="0x88" nodeset="0x8" complete_nodeset="0x8"/>
      <object type="PU" os_index="3" cpuset="0x8" complete_cpuset="0x8" nodeset="0x8" complete_nodeset="0x8"/>
      <object type="PU" os_index="7" cpuset="0x80" complete_cpuset="0x80" nodeset="0x8" complete_nodeset="0x8"/>
    </object>
    <object type="OSDev" name="rxe0" osdev_type="3"/>
  </object>
  <distances2 type="NUMANode" nbobjs="4" kind="5" indexing="os">
    <indexes length="8">0 1 2 3 </indexes>
    <u64values length="48">10 16 32 22 16 10 22 32 32 22 10 16 22 32 16 10 </u64values>
  </distances2>
</topology>
