# The mock's NetTCPIP, NetConnection and NetSecurity modules. Parameters, defaults and accepted values follow Microsoft's reference.

$Interfaces = 'Loopback Pseudo-Interface 1', 'Ethernet', 'Ethernet 2', 'Ethernet 3', 'VPN'

function New-Address([string] $Address, [byte] $Length, [string] $Alias, [string] $State = 'Preferred') {
    $family = if ($Address -like '*:*') { 'IPv6' } else { 'IPv4' }
    [pscustomobject] @{
        IPAddress = $Address; PrefixLength = $Length; AddressFamily = $family; AddressState = $State
        InterfaceAlias = $Alias; InterfaceIndex = [uint32] $Interfaces.IndexOf($Alias) + 1
    }
}

function Reset-Network {
    $Windows.Addresses = @(
        New-Address fe80::1%7 64 Ethernet
        New-Address 192.168.1.20 24 Ethernet
        New-Address 10.1.130.5 17 'Ethernet 2'
        New-Address 172.16.0.9 32 VPN
        New-Address 172.17.0.9 24 'Ethernet 3' Duplicate
        New-Address 127.0.0.1 8 'Loopback Pseudo-Interface 1'
    )
    # Only an interface that is connected has a profile.
    $Windows.Networks = @{ Ethernet = 'Private'; 'Ethernet 2' = 'Public' }
    $Windows.Rules = @()
    $null = New-NetFirewallRule -Name Other -DisplayName 'Another RoCE rule' -Protocol UDP -LocalPort 4791
}

# A module's function does not see its caller's $ErrorActionPreference, so an error stops nothing unless -ErrorAction says so.
function Write-CimError([object] $Cmdlet, [string] $Message, [string] $Category) {
    if ($Cmdlet.MyInvocation.BoundParameters['ErrorAction'] -ne 'Stop') { return }
    throw [Management.Automation.ErrorRecord]::new([Exception]::new($Message), 'Cim', $Category, $null)
}

# $Windows.Failing names one command, or the service that all need.
function Test-Firewall([object] $Cmdlet) {
    if ($Windows.Failing -notin 'mpssvc', $Cmdlet.MyInvocation.MyCommand.Name) { return $true }
    Write-CimError $Cmdlet 'There are no more endpoints available from the endpoint mapper.' NotSpecified
    $false
}

function Get-NetIPAddress {
    [CmdletBinding()]
    param([Parameter(Position = 0)] [string[]] $IPAddress, [ValidateSet('IPv4', 'IPv6')] [string[]] $AddressFamily = ('IPv4', 'IPv6'))
    $found = $Windows.Addresses | Where-Object { $_.AddressFamily -in $AddressFamily -and (-not $IPAddress -or $_.IPAddress -in $IPAddress) }
    if ($found) { $found } else { Write-CimError $PSCmdlet 'No matching MSFT_NetIPAddress objects found.' ObjectNotFound }
}

function Get-NetConnectionProfile {
    [CmdletBinding(PositionalBinding = $false)]
    param([uint32[]] $InterfaceIndex = 1..$Interfaces.Count)
    $found = foreach ($index in $InterfaceIndex) {
        $alias = $Interfaces[$index - 1]
        if ($Windows.Networks[$alias]) { [pscustomobject] @{ InterfaceAlias = $alias; InterfaceIndex = $index; NetworkCategory = $Windows.Networks[$alias] } }
    }
    if ($found) { $found } else { Write-CimError $PSCmdlet 'No MSFT_NetConnectionProfile objects found.' ObjectNotFound }
}

# An address, a subnet by bit count or by mask, a range, or a keyword. One string is never a list.
function Test-RuleAddress([string] $Text) {
    $ip = '((25[0-5]|2[0-4]\d|1?\d?\d)\.){3}(25[0-5]|2[0-4]\d|1?\d?\d)'
    $Text -match "^($ip(/([12]?\d|3[0-2])|[/-]$ip)?|Any|LocalSubnet[46]?)$"
}

function New-NetFirewallRule {
    [CmdletBinding(PositionalBinding = $false)]
    param(
        [string] $Name = "{$(New-Guid)}", [Parameter(Mandatory)] [string] $DisplayName, [string] $Description, [string] $Group,
        [ValidateSet('True', 'False')] [string] $Enabled = 'True',
        [Alias('Profile')] [ValidateSet('Any', 'Domain', 'Private', 'Public', 'NotApplicable')] [string[]] $Profiles = 'Any',
        [ValidateSet('Inbound', 'Outbound')] [string] $Direction = 'Inbound',
        [ValidateSet('NotConfigured', 'Allow', 'Block')] [string] $Action = 'Allow',
        [ValidateSet('Block', 'Allow')] [string] $EdgeTraversalPolicy = 'Block',
        [bool] $LooseSourceMapping, [bool] $LocalOnlyMapping,
        [string[]] $LocalAddress = 'Any', [string[]] $RemoteAddress = 'Any',
        [ValidatePattern('^(TCP|UDP|ICMPv[46]|Any|\d+)$')] [string] $Protocol = 'Any', [string[]] $LocalPort = 'Any', [string[]] $RemotePort = 'Any'
    )
    if (-not (Test-Firewall $PSCmdlet)) { return }
    if ($Windows.Rules | Where-Object Name -EQ $Name) { return Write-CimError $PSCmdlet 'The rule already exists.' ResourceExists }
    if (@($LocalAddress + $RemoteAddress | Where-Object { -not (Test-RuleAddress $_) }).Count) {
        return Write-CimError $PSCmdlet 'The address is invalid.' InvalidArgument
    }
    if ("$LocalPort$RemotePort" -match '\d' -and $Protocol -notin 'TCP', 'UDP') {
        return Write-CimError $PSCmdlet 'A port needs TCP or UDP.' InvalidArgument
    }
    # Addresses and ports are not properties of a rule, but of its filters.
    $rule = [pscustomobject] @{
        Name = $Name; DisplayName = $DisplayName; Description = $Description; Group = $Group; Enabled = $Enabled; Profile = $Profiles
        Direction = $Direction; Action = $Action; EdgeTraversalPolicy = $EdgeTraversalPolicy
        LooseSourceMapping = $LooseSourceMapping; LocalOnlyMapping = $LocalOnlyMapping
        MockAddressFilter = [pscustomobject] @{ LocalAddress = $LocalAddress; RemoteAddress = $RemoteAddress }
        MockPortFilter = [pscustomobject] @{ Protocol = $Protocol; LocalPort = $LocalPort; RemotePort = $RemotePort }
    }
    $Windows.Rules += $rule
    $rule
}

function Find-Rule([object] $Cmdlet, [string[]] $Names) {
    if (-not (Test-Firewall $Cmdlet)) { return }
    foreach ($name in $Names) {
        $found = $Windows.Rules | Where-Object Name -Like $name
        if ($found) { $found } elseif ($name -notmatch '[*?]') { Write-CimError $Cmdlet "No MSFT_NetFirewallRule objects found: $name" ObjectNotFound }
    }
}

function Get-NetFirewallRule {
    [CmdletBinding()]
    param([string[]] $Name = '*')
    Find-Rule $PSCmdlet $Name
}

# With no name, it removes every rule.
function Remove-NetFirewallRule {
    [CmdletBinding()]
    param([string[]] $Name = '*')
    $doomed = @(Find-Rule $PSCmdlet $Name)
    $Windows.Rules = @($Windows.Rules | Where-Object { $_ -notin $doomed })
}

function Get-NetFirewallAddressFilter([Parameter(Mandatory, ValueFromPipeline)] [object] $AssociatedNetFirewallRule) {
    process { $AssociatedNetFirewallRule.MockAddressFilter }
}

function Get-NetFirewallPortFilter([Parameter(Mandatory, ValueFromPipeline)] [object] $AssociatedNetFirewallRule) {
    process { $AssociatedNetFirewallRule.MockPortFilter }
}
